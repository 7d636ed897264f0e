"""Wraps kernels so that they write NaN wherever a fused kernel's result is undefined.

A device leaves such a result as it found the memory, which is often zero and so hides a layout that
uses it. With NaN there, that layout fails every time. `Kernels` says which results are undefined.
"""

from functools import cache

import jax
import jax.numpy as jnp

from jaxagents.models.kernels import GroupedProduct, Kernels, Partial, plain


@cache  # Equal kernels must stay equal, as they are static arguments of compiled programs.
def marking_undefined(kernels: Kernels) -> Kernels:
    """Returns the same kernels, with NaN in place of each undefined result."""

    def masked(
        q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, lengths: jax.Array
    ) -> jax.Array:
        is_read = jnp.arange(k.shape[1]) < lengths[:, None]
        k, v = (_gradient_only_in(x, is_read[..., None, None]) for x in (k, v))
        is_defined = mask.any(-1) & ~(mask & ~is_read[:, None]).any(-1)
        # A factor spoils the row's gradient too, where a `where` would set it to zero.
        factor = jnp.where(is_defined, 1, jnp.nan).astype(q.dtype)
        return kernels.masked(q, k, v, mask, lengths) * factor[..., None, None]

    def paged(
        q: jax.Array, keys: jax.Array, values: jax.Array, table: jax.Array, lengths: jax.Array
    ) -> Partial:
        capacity = table.shape[1] * keys.shape[2]
        is_defined = ((lengths >= 1) & (lengths <= capacity))[:, None, None, None]
        out, log_total = kernels.paged(q, keys, values, table, jnp.clip(lengths, 1, capacity))
        return jnp.where(is_defined, out, jnp.nan), jnp.where(is_defined, log_total, jnp.nan)

    return kernels._replace(masked=masked, paged=paged)


@cache
def marking_ungrouped(product: GroupedProduct) -> GroupedProduct:
    """Returns the same product, with NaN in the rows past its last group and in their gradient."""

    def marked(x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        in_group = (jnp.arange(len(x)) < sizes.sum())[:, None]
        return jnp.where(in_group, product(_gradient_only_in(x, in_group), weights, sizes), jnp.nan)

    return marked


@jax.custom_vjp
def _gradient_only_in(x: jax.Array, is_defined: jax.Array) -> jax.Array:
    """Returns `x`, and makes its gradient NaN wherever `is_defined` is false."""
    return x


def _spoiled(is_defined: jax.Array, gradient: jax.Array) -> tuple[jax.Array, None]:
    return jnp.where(is_defined, gradient, jnp.nan), None


_gradient_only_in.defvjp(lambda x, is_defined: (x, is_defined), _spoiled)

STAND_INS = marking_undefined(plain.PLAIN)
"""What a CPU calls in place of the fused attention kernels."""
