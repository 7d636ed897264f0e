"""Tries the update's kernels on one device before a run relies on them.

Each trial returns what went wrong, or an empty string. `sampling.trial` has the sampler's.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents.models.kernels import GroupedProduct, Kernels, plain
from jaxagents.models.kernels.undefined import marking_undefined
from jaxagents.models.sharding import one_device_mesh
from jaxagents.models.windowed_attention import BLOCK, WindowedAttention

_TOLERANCE = 0.02  # A few times bfloat16's rounding error.
_SAMPLED_ROWS = 128


class Heads(NamedTuple):
    """Holds how many query and key heads of a layer one device has, and their size."""

    queries: int
    keys: int
    size: int

    def qkv_shapes(self, tokens: int) -> list[tuple[int, int, int]]:
        """Returns the shapes of the queries, keys and values of so many tokens."""
        return [(tokens, heads, self.size) for heads in (self.queries, self.keys, self.keys)]


def update_fault(
    kernels: Kernels,
    heads: Heads,
    length: int = 2 * BLOCK,
    windows: Sequence[int] = (0,),
    dtype: Any = jnp.bfloat16,
) -> str:
    """Compares the update's attention, layout and kernel together, with attention by definition.

    The trie has a path of `length` tokens, and branches that leave it at several depths. Outputs
    and gradients are compared for each of the sliding `windows`, where 0 stands for none. Only a
    sample of the rows has a loss, so that the reference stays small at any length.
    """
    ends, depths = _forked_trie(length)
    rows = np.unique(np.linspace(0, len(ends) - 1, _SAMPLED_ROWS).astype(int))
    attention = WindowedAttention(marking_undefined(kernels), one_device_mesh(), None, length)

    def error(ends: jax.Array, depths: jax.Array, window: jax.Array | None) -> jax.Array:
        inputs = normal(dtype, *heads.qkv_shapes(len(ends)))
        visible = (jnp.arange(len(ends)) <= rows[:, None]) & (rows[:, None] < ends)
        if window is not None:
            visible &= depths[rows, None] - depths < window
        attend = partial(attention(ends[None], depths[None]), window=window)
        out, pull_back = jax.vjp(attend, *inputs)
        exact, exact_pull_back = jax.vjp(
            lambda q, k, v: by_definition(q[rows], k, v, visible), *inputs
        )
        # The queries are as good as any random numbers for the outputs' gradient.
        d_rows = inputs[0][rows[::-1]]
        gradients = pull_back(jnp.zeros_like(out).at[rows].set(d_rows))
        errors = map(_whole_error, gradients, exact_pull_back(d_rows.astype(exact.dtype)))
        return jnp.stack([*errors, row_error(out[rows], exact, finite=out)])

    # As in the decoder, one program serves all layers, and a layer with no window has a long one.
    cases = [np.int32(window or length) for window in windows] if any(windows) else [None]
    program = jax.jit(error)
    return fault_of(lambda: [program(ends, depths, window) for window in cases])


def _forked_trie(length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each token's subtree end and depth, depth first. The last few are padding."""
    ends = np.full(length, length)
    depths = np.arange(length)
    for fork in (length * 7 // 8, length // 2, length // 16):
        count = min(length - fork, BLOCK // 2 + 37)
        ends[:fork] = len(ends) + count
        ends = np.append(ends, np.full(count, len(ends) + count))
        depths = np.append(depths, fork + np.arange(count))
    padding = len(ends) + 1 + np.arange(5)
    return np.append(ends, padding).astype(np.int32), np.pad(depths, (0, 5)).astype(np.int32)


def grouped_fault(product: GroupedProduct, outputs: int, inputs: int) -> str:
    """Compares an experts' kernel with the plain one, on uneven groups of few rows and of many."""

    def error(sizes: jax.Array, rows: int, outputs: int, inputs: int) -> jax.Array:
        shapes = (rows, inputs), (len(sizes), outputs, inputs), (rows, outputs)
        x, weights, d_out = normal(jnp.bfloat16, *shapes)

        def both_ways(product: GroupedProduct) -> tuple[jax.Array, ...]:
            out, pull_back = jax.vjp(lambda x, weights: product(x, weights, sizes), x, weights)
            return out, *pull_back(d_out)

        return jnp.stack(list(map(_whole_error, both_ways(product), both_ways(plain.grouped))))

    program = jax.jit(error, static_argnums=(1, 2, 3))
    cases = [
        (np.array(sizes, np.int32), sum(sizes), *shape)
        for sizes in ([5, 0, 1, 58], [700, 0, 3, 321])
        for shape in ((outputs, inputs), (inputs, outputs))
    ]
    return fault_of(lambda: [program(*case) for case in cases])


def normal(dtype: Any, *shapes: tuple[int, ...]) -> list[jax.Array]:
    """Returns a seeded random array of each shape."""
    sizes = list(map(math.prod, shapes))
    # One draw compiles far sooner than one for each array, and the barrier keeps it from being
    # compiled again into each use.
    numbers = jax.random.normal(jax.random.key(0), (sum(sizes),)).astype(dtype)
    parts = jnp.split(jax.lax.optimization_barrier(numbers), np.cumsum(sizes)[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def by_definition(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
    """Returns JAX's own attention in float32, under the mask `visible` [rows, keys].

    `q` and the result are [rows, heads, size], and `k` and `v` [keys, kv_heads, size].
    """
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    return jax.nn.dot_product_attention(q, k, v, mask=visible[None], implementation="xla")


def row_error(result: jax.Array, exact: jax.Array, finite: jax.Array) -> jax.Array:
    """Returns the largest relative error of any row, so that one wrong row among many shows.

    It is infinite if `finite`, the whole output that the rows come from, has a NaN or an infinity.
    """
    worst = jax.vmap(_whole_error)(result, exact).max()
    return jnp.where(jnp.isfinite(finite).all(), worst, jnp.inf)


def _whole_error(result: jax.Array, exact: jax.Array) -> jax.Array:
    result, exact = result.astype(jnp.float32), exact.astype(jnp.float32)
    return jnp.linalg.norm(result - exact) / jnp.linalg.norm(exact)


def fault_of(measure: Callable[[], Sequence[jax.Array]]) -> str:
    """Runs `measure`, which returns relative errors. Returns the fault in words, or "" if none."""
    try:
        worst = np.max([np.max(np.asarray(errors)) for errors in measure()])
    except Exception as error:  # Each driver and compiler has errors of its own.
        return f"failed: {error}"
    if not np.isfinite(worst):
        return "lets an undefined result through."
    return "" if worst < _TOLERANCE else f"is off by {worst:.1%}."
