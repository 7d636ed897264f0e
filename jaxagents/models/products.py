"""Multiplies activations by a weight matrix, in the way that suits the device."""

from typing import Any

import jax
import jax.numpy as jnp

_FEW_ROWS = 64


def precision_for(dtype: Any) -> jax.lax.Precision | None:
    """Returns the matmul precision for `dtype`. By default, accelerators round float32 products."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def project(x: jax.Array, weight: jax.Array, out_dtype: Any = None) -> jax.Array:
    """Returns `x @ weight.T`, for `x` [tokens, inputs] and `weight` [outputs, inputs]."""
    weight = weight.astype(x.dtype)
    options: dict[str, Any] = {
        "precision": precision_for(x.dtype),
        "preferred_element_type": out_dtype,
    }

    def plain(x: jax.Array, weight: jax.Array) -> jax.Array:
        return jnp.einsum("ti,oi->to", x, weight, **options)

    def weight_first(x: jax.Array, weight: jax.Array) -> jax.Array:
        # A CPU repacks the right operand for every product, so that must be the small one.
        # The barriers keep XLA from undoing the transposes.
        keep = jax.lax.optimization_barrier
        return keep(jnp.dot(weight, keep(x.T), **options)).T

    if len(x) > _FEW_ROWS:
        return plain(x, weight)
    return jax.lax.platform_dependent(x, weight, cpu=weight_first, default=plain)


def only_own_adapter(low_rank: jax.Array, adapters: jax.Array | None) -> jax.Array:
    """Zeroes the ranks of `low_rank` [tokens, ranks] that belong to other tokens' adapters.

    `adapters` is [tokens, adapters], or None if the weights have only one.
    """
    if adapters is None:
        return low_rank
    return low_rank * jnp.repeat(adapters, low_rank.shape[1] // adapters.shape[1], axis=1)
