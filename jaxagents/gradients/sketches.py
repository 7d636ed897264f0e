"""Shrinks a gradient to a sketch: a short vector whose products estimate those of whole ones."""

import math
from itertools import combinations

import jax
import jax.numpy as jnp
import optax

from jaxagents.models.decoder import Params

NUMBERS_FOR_A_TENSOR = 1 << 15


@jax.jit
def sketch(gradient: Params, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns a gradient's sketch, [numbers], and its exact squared norm.

    Each entry gets a random sign, and a large tensor is then summed over some of its axes. For
    sketches with one `key`, the expected product is that of their gradients, as in a count sketch.
    Summing over whole axes needs no reshape, so a sharded tensor is never gathered.
    """
    parts = []
    for index, tensor in enumerate(jax.tree.leaves(gradient)):
        if summed := _axes_to_sum(tensor.shape):
            signs = jax.random.rademacher(jax.random.fold_in(key, index), tensor.shape, jnp.int8)
            parts.append((tensor * signs).sum(summed).ravel())
        else:
            parts.append(tensor.ravel())
    return jnp.concatenate(parts), optax.tree.norm(gradient, squared=True)


def _axes_to_sum(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the axes whose sum leaves the most numbers that a tensor may have in a sketch."""

    def numbers_left(summed: tuple[int, ...]) -> int:
        return math.prod(size for axis, size in enumerate(shape) if axis not in summed)

    axes = range(len(shape))
    subsets = (summed for count in range(len(shape) + 1) for summed in combinations(axes, count))
    return max((s for s in subsets if numbers_left(s) <= NUMBERS_FOR_A_TENSOR), key=numbers_left)
