"""Runs the gated delta rule over a packed trie, in which a branch starts from its parent's state.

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
from jaxagents.models.buckets import ceil_div
from jaxagents.models.delta import Chunks, DeltaInputs, Transition, state_precision
from jaxagents.models.layer import Recur
from jaxagents.models.sharding import ROWS, delta_axis, per_device, with_context

CHUNK = 64
_ROOM = 1.5
"""The chunks of a pack hold this many times its tokens."""


class Layout(NamedTuple):
    """Says how the tokens of one packed trie are cut into chunks, and how the chunks connect."""

    tokens: Any  # [chunks, taps - 1 + CHUNK]: the ancestors that it convolves, then its own
    parents: Any  # [chunks]: the chunk that it hangs from
    inherited: Any  # [chunks]: how many of that chunk's tokens are its ancestors
    places: Any  # [pack]: where each token is among the chunks' own


def chunks_in(tokens: int) -> int:
    """Returns how many chunks a run of so many tokens takes."""
    return ceil_div(tokens, CHUNK)


def room_for(chunks: int) -> int:
    """Returns the length of the shortest pack that has room for so many chunks."""
    return int(np.ceil((chunks - 1) * CHUNK / _ROOM))


def lay_out(runs: Sequence[tuple[int, int, int]], length: int, taps: int) -> Layout:
    """Returns the layout of a pack of `length` tokens.

    Each run is its first token's parent, or -1 at a root, and its start and end in the pack.
    """
    count = int(_ROOM * length) // CHUNK + 1
    tokens = np.full((count, taps - 1 + CHUNK), length, np.int32)  # That index reads as zeros.
    parents, inherited = np.zeros((2, count), np.int32)
    places = np.zeros(length, np.int32)
    chunk = 0
    for parent, start, end in runs:
        for first in range(start, end, CHUNK):
            indices = np.arange(first, min(first + CHUNK, end))
            if parent >= 0:
                above, taken = divmod(places[parent], CHUNK)
                parents[chunk] = above
                inherited[chunk] = taken + 1
                tokens[chunk, : taps - 1] = tokens[above, taken + 1 : taken + taps]
            tokens[chunk, taps - 1 :][: len(indices)] = indices
            places[indices] = chunk * CHUNK + indices - first
            parent = indices[-1]
            chunk += 1
    return Layout(tokens, parents, inherited, places)


def tree_delta(delta: DeltaNet, mesh: Mesh, layout: Layout) -> Recur:
    """Returns the recurrence for a batch of tries, one for each device. `layout` stacks theirs."""
    axis = with_context(delta_axis(delta, mesh))
    heads = PartitionSpec(ROWS, axis)
    specs = (PartitionSpec(ROWS), DeltaInputs(heads, PartitionSpec(None, axis), heads, heads))  # type: ignore[arg-type]
    return partial(per_device(partial(_one_trie, delta), mesh, specs, heads), layout)


def _one_trie(delta: DeltaNet, layout: Layout, inputs: DeltaInputs) -> jax.Array:
    tokens, parents, inherited, places = (x.squeeze(0) for x in layout)

    def gather(x: jax.Array, skipped: int) -> jax.Array:
        return x.at[tokens[:, skipped:]].get(mode="fill", fill_value=0)

    rate, log_decay = (gather(x, delta.taps - 1) for x in (inputs.rate, inputs.log_decay))
    inputs = inputs._replace(rate=rate, log_decay=log_decay)
    precision = state_precision(inputs.mixed.dtype)
    with jax.default_matmul_precision(precision):
        chunks = Chunks.of(delta, gather(inputs.mixed, 0), inputs)
        steps = jax.tree.map(lambda x: x[parents], chunks).transition(inherited)
        out = chunks.outputs(_states(precision, steps, parents))
    return out.astype(inputs.mixed.dtype)[places]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _states(precision: str, steps: Transition, parents: jax.Array) -> jax.Array:
    """Returns the state before each chunk, given the steps that lead there from its parent's.

    It has its own gradient, because JAX's would add up all the states at each chunk.
    """

    def fill(states: jax.Array, chunk: tuple) -> tuple[jax.Array, None]:
        index, step, parent = chunk
        return jax.lax.dynamic_update_index_in_dim(states, step(states[parent]), index, 0), None

    empty = jnp.zeros((*steps.keys.shape[:3], steps.keys.shape[-1], steps.values.shape[-1]))
    with jax.default_matmul_precision(precision):
        return jax.lax.scan(fill, empty, (jnp.arange(len(parents)), steps, parents))[0]


def _states_forward(precision: str, steps: Transition, parents: jax.Array) -> tuple:
    states = _states(precision, steps, parents)
    return states, (steps, parents, states)


def _states_backward(precision: str, saved: tuple, d_states: jax.Array) -> tuple[Transition, None]:
    steps, parents, states = saved

    def pass_up(total: jax.Array, chunk: tuple) -> tuple[jax.Array, None]:
        index, step, parent = chunk
        above = step.decay * total[index] - step.erased.mT @ (step.keys @ total[index])
        return jax.lax.dynamic_update_index_in_dim(total, total[parent] + above, parent, 0), None

    with jax.default_matmul_precision(precision):
        chunks = (jnp.arange(len(parents)), steps, parents)
        total = jax.lax.scan(pass_up, d_states, chunks, reverse=True)[0]
        return jax.vjp(lambda steps: steps(states[parents]), steps)[1](total)[0], None


_states.defvjp(_states_forward, _states_backward)
