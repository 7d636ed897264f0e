"""Computes the experts' grouped product on an H100 or H200, with the Mosaic kernel in JAX.

XLA's own `ragged_dot` would run every expert on every row on a GPU.
"""

from functools import partial

import jax
from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

from jaxagents.models.kernels import plain

_TILE = 64
"""The kernel's smallest tile, which must divide both of a weight's dimensions."""


@partial(jax.jit, static_argnums=3)  # Its lowering takes seconds, so layers must share it.
def _kernel(x: jax.Array, weights: jax.Array, sizes: jax.Array, transposed: bool) -> jax.Array:
    outputs = weights.shape[1 if transposed else 2]
    return ragged_dot(
        x,
        weights,
        group_sizes=sizes,
        transpose_rhs=transposed,
        block_m=2 * _TILE if len(x) >= 4 * _TILE * len(sizes) else _TILE,
        block_n=_TILE if outputs % (2 * _TILE) else 2 * _TILE,
        block_k=_TILE,
        max_concurrent_steps=4,
        grid_block_n=1,
    )


@jax.custom_vjp
def grouped(x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    """Computes a `GroupedProduct` in bfloat16."""
    return _kernel(x, weights, sizes, True)


def _backward(saved: tuple, d_out: jax.Array) -> tuple:
    x, weights, sizes = saved
    # JAX's kernel for the weights' gradient cannot be compiled without the GPU. LoRA needs none.
    (d_weights,) = jax.vjp(lambda weights: plain.grouped(x, weights, sizes), weights)[1](d_out)
    return _kernel(d_out, weights, sizes, False), d_weights, None


grouped.defvjp(lambda *inputs: (grouped(*inputs), inputs), _backward)
