"""Runs Gated DeltaNet layers over a pool of states. As in attention, a layer has no loop."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, PartitionSpec

from jaxagents.models.architecture import DeltaNet
from jaxagents.models.delta import Chunks, DeltaInputs, Transition, one_token, state_precision
from jaxagents.models.sharding import delta_axis, per_device
from jaxagents.sampling.prefix_cache import SCRATCH
from jaxagents.sampling.state_cache import EMPTY, Stretch


class LayerStates(NamedTuple):
    """Holds one recurrent layer's states. `StateCache` says which slot holds what."""

    states: jax.Array  # [slots, heads, sharing, key size, value size], in float32
    tails: jax.Array  # [slots, heads, taps - 1, channels]: the convolution's last inputs

    @classmethod
    def empty(cls, delta: DeltaNet, slots: int, dtype: Any) -> "LayerStates":
        """Returns so many slots of zeros."""
        state = (delta.sharing, delta.key_size, delta.value_size)
        return cls(
            jnp.zeros((slots, delta.key_heads, *state), jnp.float32),
            jnp.zeros((slots, delta.key_heads, delta.taps - 1, delta.channels), dtype),
        )


class Tiles(NamedTuple):
    """Describes the tiles of a prefill. Each goes on from a slot, or from an earlier tile."""

    sources: Any  # [tiles]: the slot of the state before it
    parents: Any  # [tiles]: the earlier tile, or -1
    lengths: Any  # [tiles]
    targets: Any  # [tiles]: the slot for the state after it
    before: Any  # [tiles, taps - 1]: rows of all the sources' tails followed by all the tokens
    after: Any  # the same, for what the target keeps


def plan_tiles(tiles: Sequence[Stretch], count: int, size: int, taps: int) -> Tiles:
    """Returns the plan of `count` tiles of `size` tokens. Those past `tiles` are padding."""
    sources, targets = np.full(count, EMPTY, np.int32), np.full(count, SCRATCH, np.int32)
    parents = np.full(count, -1, np.int32)
    lengths = np.zeros(count, np.int32)
    before = np.arange(count * (taps - 1), dtype=np.int32).reshape(count, -1)
    after = before.copy()
    writers: dict[int, int] = {}  # The last tile that writes each slot.
    for index, (span, source, target) in enumerate(tiles):
        sources[index] = source
        lengths[index] = span.stop - span.start
        if source in writers:
            parents[index] = writers[source]
            before[index] = after[writers[source]]
        rows = before.size + index * size + np.arange(lengths[index])
        after[index] = np.concatenate([before[index], rows])[1 - taps :]
        writers[target] = index
    targets[list(writers.values())] = list(writers)
    return Tiles(sources, parents, lengths, targets, before, after)


def recur(
    delta: DeltaNet, mesh: AbstractMesh, inputs: DeltaInputs, pool: LayerStates, where: Any
) -> tuple[jax.Array, LayerStates]:
    """Returns the layer's outputs [tokens, heads, sharing, value size], and its new states.

    `where` is a prefill's `Tiles`, or in decoding each row's slot.
    """
    heads = PartitionSpec(None, delta_axis(delta, mesh))
    on_device = partial(_prefill if isinstance(where, Tiles) else _decode, delta)
    return per_device(on_device, mesh, (heads, heads, PartitionSpec()), heads)(inputs, pool, where)


def _decode(
    delta: DeltaNet, inputs: DeltaInputs, pool: LayerStates, slots: jax.Array
) -> tuple[jax.Array, LayerStates]:
    history = jnp.concatenate([pool.tails[slots].swapaxes(1, 2), inputs.mixed[:, None]], 1)
    out, states = one_token(delta, history, inputs, pool.states[slots])
    return out, _written(pool, slots, states, history[:, 1:])


def _prefill(
    delta: DeltaNet, inputs: DeltaInputs, pool: LayerStates, tiles: Tiles
) -> tuple[jax.Array, LayerStates]:
    by_token = (inputs.mixed, inputs.rate, inputs.log_decay)
    mixed, rate, log_decay = (x.reshape(len(tiles.sources), -1, *x.shape[1:]) for x in by_token)
    tails = jax.lax.collapse(pool.tails[tiles.sources].swapaxes(1, 2), 0, 2)
    rows = jnp.concatenate([tails, inputs.mixed])
    history = jnp.concatenate([rows[tiles.before], mixed], 1)
    stored = pool.states[tiles.sources]
    with jax.default_matmul_precision(state_precision(mixed.dtype)):
        chunks = Chunks.of(delta, history, inputs._replace(rate=rate, log_decay=log_decay))
        ends = _end_states(chunks.transition(tiles.lengths), stored, tiles.parents)
        out = chunks.outputs(_where(tiles.parents < 0, stored, ends[tiles.parents]))
    written = _written(pool, tiles.targets, ends, rows[tiles.after])
    # Without the barrier, XLA writes every layer's states last, and holds their inputs until then.
    return jax.lax.optimization_barrier((out.astype(mixed.dtype), written))


def _end_states(steps: Transition, stored: jax.Array, parents: jax.Array) -> jax.Array:
    """Returns the state after each tile, by pointer doubling over the tiles' `parents`.

    A step is affine in the state, so each round composes it with twice as many ancestors.
    """
    ends = steps(_where(parents < 0, stored, 0))
    maps = steps.decay * jnp.eye(stored.shape[-2]) - steps.keys.mT @ steps.erased
    for _ in range((len(parents) - 1).bit_length()):
        ends = _where(parents < 0, ends, ends + maps @ ends[parents])
        maps = maps @ maps[parents]
        parents = jnp.where(parents < 0, -1, parents[parents])
    return ends


def _where(tiles: jax.Array, states: jax.Array, others: Any) -> jax.Array:
    return jnp.where(tiles.reshape(-1, 1, 1, 1, 1), states, others)


def _written(pool: LayerStates, slots: jax.Array, states: jax.Array, tails: Any) -> LayerStates:
    states = pool.states.at[slots].set(states)
    return LayerStates(states, pool.tails.at[slots].set(tails.swapaxes(1, 2)))
