"""A softmax-weighted sum that takes its keys a block at a time (Dao et al. 2022)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxagents.models.products import precision_for

HIDDEN = -1e30
"""The score of a key that is not seen. It is finite, so that a row of them gives no NaN."""


class Softmax(NamedTuple):
    """The sum in progress, over the keys seen so far. Arrays are [batch, heads, rows, ...]."""

    peak: jax.Array
    total: jax.Array
    weighted: jax.Array

    @classmethod
    def empty(cls, q: jax.Array) -> "Softmax":
        peak = jnp.full((*q.shape[:-1], 1), HIDDEN, jnp.float32)
        return cls(peak, jnp.zeros_like(peak), jnp.zeros(q.shape, jnp.float32))

    def add(self, q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> "Softmax":
        """Takes in more keys. Hidden ones count only until a visible one outweighs them."""
        scores = masked_scores(q, k, visible)
        peak = jnp.maximum(self.peak, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        return Softmax(
            peak,
            self.total * fade + weights.sum(-1, keepdims=True),
            self.weighted * fade + dot("...qk,...kd->...qd", weights, v),
        )

    def result(self, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
        """The attention's output, and the log of each row's total weight as [..., 1]."""
        return (self.weighted / self.total).astype(dtype), self.peak + jnp.log(self.total)


def dot(pattern: str, a: jax.Array, b: jax.Array) -> jax.Array:
    precision = precision_for(b.dtype)
    return jnp.einsum(
        pattern, a.astype(b.dtype), b, precision=precision, preferred_element_type=jnp.float32
    )


def masked_scores(q: jax.Array, k: jax.Array, visible: jax.Array) -> jax.Array:
    return jnp.where(visible, dot("...qd,...kd->...qk", q, k) * q.shape[-1] ** -0.5, HIDDEN)


def fold_heads(x: jax.Array, kv_heads: int) -> jax.Array:
    """[..., tokens, heads, size] to [..., kv_heads, tokens * heads / kv_heads, size].

    Query heads that share a key head become more query rows, so keys are never repeated.
    """
    *lead, tokens, _, size = x.shape
    grouped = x.reshape(*lead, tokens, kv_heads, -1, size)
    return jnp.swapaxes(grouped, -4, -3).reshape(*lead, kv_heads, -1, size)


def unfold_heads(x: jax.Array, tokens: int) -> jax.Array:
    *lead, kv_heads, _, size = x.shape
    grouped = x.reshape(*lead, kv_heads, tokens, -1, size)
    return jnp.swapaxes(grouped, -4, -3).reshape(*lead, tokens, -1, size)
