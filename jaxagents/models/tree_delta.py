"""The gated delta rule over a packed trie, in which a branch starts from its parent's state.

A run is a stretch of tokens that each follow the one before. Runs are cut into chunks, and a chunk
may hang from any token of an earlier one. Only this layer sees the chunks' padding.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxagents.models.architecture import DeltaNet
from jaxagents.models.delta import Chunks, DeltaInputs, Step, wide_precision
from jaxagents.models.layer import Recur
from jaxagents.models.sharding import ROWS, delta_axis

CHUNK = 64
_ROOM = 1.5
"""The chunks of a pack hold this many times its tokens."""


class Layout(NamedTuple):
    tokens: Any  # [chunks, taps - 1 + CHUNK]: the ancestors that it convolves, then its own
    parents: Any  # [chunks]: the chunk that it hangs from
    inherited: Any  # [chunks]: how many of that chunk's tokens are its ancestors
    places: Any  # [pack]: where each token is among the chunks' own


def chunks_in(tokens: int) -> int:
    return -(-tokens // CHUNK)


def room_for(chunks: int) -> int:
    """The shortest pack that has so many chunks."""
    return int(np.ceil((chunks - 1) * CHUNK / _ROOM))


def lay_out(runs: Sequence[tuple[int, int, int]], length: int, taps: int) -> Layout:
    """Each run is its first token's parent, or -1, and its start and end in a pack of `length`."""
    count = int(_ROOM * length) // CHUNK + 1
    tokens = np.full((count, taps - 1 + CHUNK), length, np.int32)  # That index reads as zeros.
    (parents, inherited), places = np.zeros((2, count), np.int32), np.zeros(length, np.int32)
    chunk = 0
    for parent, start, end in runs:
        for first in range(start, end, CHUNK):
            own = np.arange(first, min(first + CHUNK, end))
            if parent >= 0:
                above, taken = divmod(places[parent], CHUNK)
                parents[chunk], inherited[chunk] = above, taken + 1
                tokens[chunk, : taps - 1] = tokens[above, taken + 1 : taken + taps]
            tokens[chunk, taps - 1 :][: len(own)] = own
            places[own] = chunk * CHUNK + own - first
            parent, chunk = own[-1], chunk + 1
    return Layout(tokens, parents, inherited, places)


def tree_delta(delta: DeltaNet, mesh: Mesh, layout: Layout) -> Recur:
    """For a batch of tries, whose layouts are stacked."""
    axis = delta_axis(delta, mesh)
    heads = PartitionSpec(ROWS, axis)
    specs: Any = (PartitionSpec(ROWS), DeltaInputs(heads, PartitionSpec(None, axis), heads, heads))  # type: ignore[arg-type]
    on_each = jax.shard_map(
        partial(_one_trie, delta), mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False
    )
    return partial(on_each, layout)


def _one_trie(delta: DeltaNet, layout: Layout, inputs: DeltaInputs) -> jax.Array:
    tokens, parents, inherited, places = (x.squeeze(0) for x in layout)

    def gather(x: jax.Array, skipped: int) -> jax.Array:
        return x.at[tokens[:, skipped:]].get(mode="fill", fill_value=0)

    rate, log_decay = (gather(x, delta.taps - 1) for x in inputs[2:])
    precision = wide_precision(inputs.mixed.dtype).name.lower()
    with jax.default_matmul_precision(precision):
        chunks = Chunks.of(
            delta, gather(inputs.mixed, 0), inputs._replace(rate=rate, log_decay=log_decay)
        )
        steps = jax.tree.map(lambda x: x[parents], chunks).step(inherited)
        out = chunks.outputs(_states(precision, steps, parents))
    return out.astype(inputs.mixed.dtype)[places]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _states(precision: str, steps: Step, parents: jax.Array) -> jax.Array:
    """The state before each chunk. JAX's own gradient would add all of them up at each chunk."""

    def fill(states: jax.Array, one: tuple[jax.Array, Step, jax.Array]) -> tuple[jax.Array, None]:
        index, step, parent = one
        return jax.lax.dynamic_update_index_in_dim(states, step(states[parent]), index, 0), None

    empty = jnp.zeros((*steps.keys.shape[:3], steps.keys.shape[-1], steps.values.shape[-1]))
    with jax.default_matmul_precision(precision):
        return jax.lax.scan(fill, empty, (jnp.arange(len(parents)), steps, parents))[0]


def _states_forward(precision: str, steps: Step, parents: jax.Array) -> tuple[jax.Array, tuple]:
    states = _states(precision, steps, parents)
    return states, (steps, parents, states)


def _states_backward(precision: str, saved: tuple, changes: jax.Array) -> tuple[Step, None]:
    steps, parents, states = saved

    def pass_up(total: jax.Array, one: tuple[jax.Array, Step, jax.Array]) -> tuple[jax.Array, None]:
        index, step, parent = one
        above = step.fade * total[index] - step.erased.mT @ (step.keys @ total[index])
        return jax.lax.dynamic_update_index_in_dim(total, total[parent] + above, parent, 0), None

    with jax.default_matmul_precision(precision):
        chunks = (jnp.arange(len(parents)), steps, parents)
        total = jax.lax.scan(pass_up, changes, chunks, reverse=True)[0]
        return jax.vjp(lambda steps: steps(states[parents]), steps)[1](total)[0], None


_states.defvjp(_states_forward, _states_backward)
