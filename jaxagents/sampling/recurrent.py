"""Gated DeltaNet layers over a pool of states. As in attention, a layer has no loop."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, PartitionSpec

from jaxagents.models.architecture import DeltaNet
from jaxagents.models.delta import Chunks, DeltaInputs, Step, one_token, wide_precision
from jaxagents.models.sharding import delta_axis
from jaxagents.sampling.prefix_cache import SCRATCH
from jaxagents.sampling.state_cache import EMPTY, Stretch


class LayerStates(NamedTuple):
    states: jax.Array  # [slots, heads, sharing, key size, value size], in float32
    tails: jax.Array  # [slots, heads, taps - 1, channels]: the convolution's last inputs

    @classmethod
    def empty(cls, delta: DeltaNet, slots: int, dtype: Any) -> "LayerStates":
        state = (delta.sharing, delta.key_size, delta.value_size)
        return cls(
            jnp.zeros((slots, delta.key_heads, *state), jnp.float32),
            jnp.zeros((slots, delta.key_heads, delta.taps - 1, delta.channels), dtype),
        )


class Tiles(NamedTuple):
    """The tiles of a prefill. Each goes on from a slot, or from an earlier tile."""

    sources: Any  # [tiles]: slots
    parents: Any  # [tiles]: the earlier tile, or -1
    lengths: Any  # [tiles]
    targets: Any  # [tiles]: slots
    before: Any  # [tiles, taps - 1]: rows of all the sources' tails followed by all the tokens
    after: Any  # the same, for what the target keeps


def plan_tiles(tiles: Sequence[Stretch], count: int, size: int, taps: int) -> Tiles:
    """`count` tiles of `size` tokens. Those past `tiles` are padding."""
    before = np.arange(count * (taps - 1), dtype=np.int32).reshape(count, -1)
    sources, parents, lengths, targets = (
        np.full(count, n, np.int32) for n in (EMPTY, -1, 0, SCRATCH)
    )
    after, writers = before.copy(), dict[int, int]()
    for index, (span, source, target) in enumerate(tiles):
        sources[index], lengths[index] = source, span.stop - span.start
        if source in writers:
            parents[index], before[index] = writers[source], after[writers[source]]
        own = before.size + index * size + np.arange(lengths[index])
        after[index], writers[target] = np.concatenate([before[index], own])[1 - taps :], index
    targets[list(writers.values())] = list(writers)
    return Tiles(sources, parents, lengths, targets, before, after)


def recur(
    delta: DeltaNet, mesh: AbstractMesh, inputs: DeltaInputs, pool: LayerStates, where: Any
) -> tuple[jax.Array, LayerStates]:
    """`where` is a prefill's `Tiles`, or in decoding each row's slot."""
    heads = PartitionSpec(None, delta_axis(delta, mesh))
    own = partial(_prefill if isinstance(where, Tiles) else _decode, delta)
    specs: dict[str, Any] = {"in_specs": (heads, heads, PartitionSpec()), "out_specs": heads}
    return jax.shard_map(own, mesh=mesh, check_vma=False, **specs)(inputs, pool, where)


def _decode(
    delta: DeltaNet, inputs: DeltaInputs, pool: LayerStates, slots: jax.Array
) -> tuple[jax.Array, LayerStates]:
    history = jnp.concatenate([pool.tails[slots].swapaxes(1, 2), inputs.mixed[:, None]], 1)
    out, states = one_token(delta, history, inputs, pool.states[slots])
    return out, _written(pool, slots, states, history[:, 1:])


def _prefill(
    delta: DeltaNet, inputs: DeltaInputs, pool: LayerStates, tiles: Tiles
) -> tuple[jax.Array, LayerStates]:
    mixed, rate, log_decay = (
        x.reshape(len(tiles.sources), -1, *x.shape[1:]) for x in (inputs.mixed, *inputs[2:])
    )
    tails = jax.lax.collapse(pool.tails[tiles.sources].swapaxes(1, 2), 0, 2)
    rows = jnp.concatenate([tails, inputs.mixed])
    history, stored = jnp.concatenate([rows[tiles.before], mixed], 1), pool.states[tiles.sources]
    with jax.default_matmul_precision(wide_precision(mixed.dtype).name.lower()):
        chunks = Chunks.of(delta, history, inputs._replace(rate=rate, log_decay=log_decay))
        ends = _end_states(chunks.step(tiles.lengths), stored, tiles.parents)
        out = chunks.outputs(_where(tiles.parents < 0, stored, ends[tiles.parents]))
    return out.astype(mixed.dtype), _written(pool, tiles.targets, ends, rows[tiles.after])


def _end_states(steps: Step, stored: jax.Array, parents: jax.Array) -> jax.Array:
    """A step is affine in the state, so each round composes it with twice as many ancestors."""
    ends = steps(_where(parents < 0, stored, 0))
    maps = steps.fade * jnp.eye(stored.shape[-2]) - steps.keys.mT @ steps.erased
    for _ in range((len(parents) - 1).bit_length()):
        ends = _where(parents < 0, ends, ends + maps @ ends[parents])
        maps, parents = maps @ maps[parents], jnp.where(parents < 0, -1, parents[parents])
    return ends


def _where(tiles: jax.Array, states: jax.Array, others: Any) -> jax.Array:
    return jnp.where(tiles.reshape(-1, 1, 1, 1, 1), states, others)


def _written(pool: LayerStates, slots: jax.Array, states: jax.Array, tails: Any) -> LayerStates:
    return LayerStates(
        pool.states.at[slots].set(states), pool.tails.at[slots].set(tails.swapaxes(1, 2))
    )
