"""The experts' grouped product on an H100 or H200, by the Mosaic kernel that comes with JAX.

XLA's own `ragged_dot` runs every expert on a GPU.
"""

from functools import partial

import jax
from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

from jaxagents.models.kernels import plain

_TILE = 64
"""It must divide both of a weight's dimensions."""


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
    return _kernel(x, weights, sizes, True)


def _backward(saved: tuple, change: jax.Array) -> tuple:
    x, weights, sizes = saved
    # JAX's kernel for this one cannot be compiled without the GPU. Adapters do not need it.
    (d_weights,) = jax.vjp(lambda own: plain.grouped(x, own, sizes), weights)[1](change)
    return _kernel(change, weights, sizes, False), d_weights, None


grouped.defvjp(lambda *inputs: (grouped(*inputs), inputs), _backward)
