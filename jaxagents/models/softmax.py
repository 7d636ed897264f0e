"""Computes attention with an online softmax, a block of keys at a time (Dao et al. 2022)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxagents.models.products import precision_for

HIDDEN = -1e30
"""The score of a key that is not seen. It is finite, so that a row of them gives no NaN."""


class Softmax(NamedTuple):
    """Holds the running sums of attention over the keys seen so far, in float32."""

    peak: jax.Array  # [..., rows, 1]: the highest score
    total: jax.Array  # [..., rows, 1]: the sum of the weights, `exp(score - peak)`
    weighted: jax.Array  # [..., rows, size]: the sum of the values times their weights

    @classmethod
    def empty(cls, q: jax.Array) -> "Softmax":
        """Returns the sums before any key, for queries [..., rows, size]."""
        peak = jnp.full((*q.shape[:-1], 1), HIDDEN, jnp.float32)
        return cls(peak, jnp.zeros_like(peak), jnp.zeros(q.shape, jnp.float32))

    def add(self, q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> "Softmax":
        """Takes in `k` and `v` [..., keys, size], under the mask `visible` [..., rows, keys].

        Hidden keys count only until a visible one outweighs them.
        """
        scores = masked_scores(q, k, visible)
        peak = jnp.maximum(self.peak, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - peak)
        rescale = jnp.exp(self.peak - peak)
        total = self.total * rescale + weights.sum(-1, keepdims=True)
        return Softmax(peak, total, self.weighted * rescale + dot("...qk,...kd->...qd", weights, v))

    def result(self, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
        """Returns the output [..., rows, size], and the scores' log-sum-exp [..., rows, 1]."""
        return (self.weighted / self.total).astype(dtype), self.peak + jnp.log(self.total)


def with_sinks(out: jax.Array, log_total: jax.Array, sinks: jax.Array | None) -> jax.Array:
    """Returns attention's output [..., heads, size], had each head's sink joined its softmax.

    A sink is a score [heads] with no value. `log_total` is the keys' log-sum-exp [..., heads, 1].
    """
    if sinks is None:
        return out
    return (out * jax.nn.sigmoid(log_total - sinks[:, None])).astype(out.dtype)


def dot(pattern: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns a float32 einsum whose operands are both in the type of `b`."""
    precision = precision_for(b.dtype)
    return jnp.einsum(
        pattern, a.astype(b.dtype), b, precision=precision, preferred_element_type=jnp.float32
    )


def masked_scores(q: jax.Array, k: jax.Array, visible: jax.Array) -> jax.Array:
    """Returns the scaled scores [..., rows, keys], with `HIDDEN` for a key that is not visible."""
    return jnp.where(visible, dot("...qd,...kd->...qk", q, k) * q.shape[-1] ** -0.5, HIDDEN)


def fold_heads(x: jax.Array, kv_heads: int) -> jax.Array:
    """Turns [..., tokens, heads, size] into [..., kv_heads, tokens * heads / kv_heads, size].

    Query heads that share a key head become more query rows, so keys are never repeated.
    """
    *lead, tokens, _, size = x.shape
    grouped = x.reshape(*lead, tokens, kv_heads, -1, size)
    return jnp.swapaxes(grouped, -4, -3).reshape(*lead, kv_heads, -1, size)


def unfold_heads(x: jax.Array, tokens: int) -> jax.Array:
    """Undoes `fold_heads`, and returns [..., tokens, heads, size]."""
    *lead, kv_heads, _, size = x.shape
    grouped = x.reshape(*lead, kv_heads, tokens, -1, size)
    return jnp.swapaxes(grouped, -4, -3).reshape(*lead, tokens, -1, size)
