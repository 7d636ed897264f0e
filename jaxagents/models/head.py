"""Defines the one next-token distribution that the sampler, trainer and reference share."""

import chex
import jax
import jax.numpy as jnp

from jaxagents.models.products import project

# Finite, so that an excluded token adds 0 * finite to an entropy or a gradient, not NaN.
_EXCLUDED = -1e30


def policy_logits(
    hidden: jax.Array,
    head: jax.Array,
    temperature: jax.Array,
    allowed: jax.Array,
    vocab: int,
    masks: jax.Array | None = None,
    cap: float = 0.0,
) -> jax.Array:
    """Returns float32 logits [rows, head rows], hugely negative for a token that may not be drawn.

    Args:
        hidden: [rows, width].
        head: [head rows, width]. Rows from `vocab` on are padding that has no token.
        temperature: [rows], above zero.
        allowed: [rows, n] token ids, or -1 for none. A row of only -1 allows every token.
        vocab: The size of the tokenizer.
        masks: [rows, bytes], with a bit for each token, lowest first. They limit a row of only -1.
        cap: The model's `logit_cap`.
    """
    chex.assert_rank([hidden, head, temperature, allowed], [2, 2, 1, 2])
    logits = project(hidden, head, jnp.float32)
    if cap:
        logits = cap * jnp.tanh(logits / cap)
    logits /= temperature[:, None]
    size = head.shape[0]
    unconstrained = (allowed < 0).all(-1, keepdims=True) & (jnp.arange(size) < vocab)
    if masks is not None:
        bits = jnp.unpackbits(masks, axis=-1, count=size, bitorder="little")
        unconstrained &= bits.astype(bool)
    open_tokens = jax.vmap(lambda row, ids: row.at[ids].set(True, mode="drop"))(
        unconstrained, jnp.where(allowed < 0, size, allowed)
    )
    return jnp.where(open_tokens, logits, _EXCLUDED)


def log_prob_and_entropy(logits: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the log-probs of `tokens` [rows] and the entropies, from `logits` [rows, vocab]."""
    shifted = logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    weights = jnp.exp(shifted)
    total = weights.sum(-1)
    log_prob = jnp.take_along_axis(shifted, tokens[:, None], -1)[:, 0] - jnp.log(total)
    return log_prob, jnp.log(total) - (weights * shifted).sum(-1) / total


def values(hidden: jax.Array, head: jax.Array) -> jax.Array:
    """Returns a critic's values [rows] of `hidden` [rows, width].

    `head` is [width + 1], with the bias last.
    """
    return (hidden.astype(jnp.float32) * head[:-1]).sum(-1) + head[-1]
