"""Turns each row's logits into its next token."""

from functools import partial

import jax
import jax.numpy as jnp

_BITS_A_PASS = 4


def truncated(
    logits: jax.Array, top_k: jax.Array | None, top_p: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Cuts off the unlikely tokens, without a sort. As in transformers, top-p follows top-k.

    Args:
        logits: [rows, vocabulary], in float32.
        top_k: [rows], where 0 is off. None if it is off in every row.
        top_p: [rows], where 1 is off. None if it is off in every row.

    Returns:
        The logits with minus infinity for each token that is cut off, and [rows] the probability
        that the other tokens had. A token that ties with one that stays also stays.
    """
    cut = logits
    if top_k is not None:
        stays = _likeliest(cut, jnp.ones_like(cut), top_k)
        cut = jnp.where(stays | (top_k == 0)[:, None], cut, -jnp.inf)
    if top_p is not None:
        stays = _likeliest(cut, jax.nn.softmax(cut), top_p)
        cut = jnp.where(stays | (top_p == 1)[:, None], cut, -jnp.inf)
    return cut, jnp.exp(jax.nn.logsumexp(cut, -1) - jax.nn.logsumexp(logits, -1))


def _likeliest(logits: jax.Array, weights: jax.Array, goal: jax.Array) -> jax.Array:
    """Marks, as [rows, vocabulary], the fewest top tokens whose weights reach `goal` [rows].

    If no tokens reach it, all are marked. It finds the highest threshold that leaves so much
    weight, a few bits at a time from the top. That is exact, in eight passes over the logits.
    """
    bits = jax.lax.bitcast_convert_type(logits, jnp.uint32)
    ranks = jnp.where(bits >> 31, ~bits, bits | jnp.uint32(1 << 31))  # In the floats' order.

    def refine(threshold: jax.Array, unit: jax.Array) -> tuple[jax.Array, None]:
        # Separate sums of the same arrays fuse into one pass.
        tried = [threshold + digit * unit for digit in range(1, 2**_BITS_A_PASS)]
        reached = [jnp.where(ranks >= x[:, None], weights, 0).sum(-1) >= goal for x in tried]
        return threshold + unit * jnp.stack(reached).sum(0, dtype=jnp.uint32), None

    units = jnp.uint32(1) << jnp.arange(0, 32, _BITS_A_PASS, dtype=jnp.uint32)[::-1]
    threshold, _ = jax.lax.scan(refine, jnp.zeros(len(logits), jnp.uint32), units)
    return ranks >= threshold[:, None]


def running_sums(masses: jax.Array) -> jax.Array:
    """Returns the cumulative sums of each row of `masses` [rows, n], as one reduction.

    With jax 0.12 on a GPU, `cumsum` of a sharded row becomes a loop, or fails to compile.
    """
    return jnp.where(jnp.tri(masses.shape[1], dtype=bool), masses[:, None], 0).sum(-1)


def draw(logits: jax.Array, uniforms: jax.Array, greedy: jax.Array) -> jax.Array:
    """Returns a token [rows] from the softmax of `logits` [rows, vocabulary].

    It inverts the distribution function at `uniforms` [rows], first over blocks of tokens and then
    within one. That takes one random number for each row, where Gumbel noise takes one for each
    token. A row that is `greedy` [rows] gets the first of its likeliest tokens.
    """
    rows, size = logits.shape
    block = int(size**0.5) + 1
    shifted = logits - logits.max(-1, keepdims=True)
    weights = jnp.where(greedy[:, None], shifted == 0, jnp.exp(shifted))
    blocks = jnp.pad(weights, ((0, 0), (0, -size % block))).reshape(rows, -1, block)

    def invert(masses: jax.Array, share: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the index where each row's sum passes `share` of its total, and how far in."""
        cumulative = jax.lax.platform_dependent(
            masses, cpu=partial(jnp.cumsum, axis=1), default=running_sums
        )
        point = share[:, None] * cumulative[:, -1:]
        # Rounding must never land on a token with no mass.
        last = masses.shape[1] - 1 - jnp.argmax(masses[:, ::-1] > 0, -1)
        passed = (cumulative > point) & (masses > 0)
        index = jnp.where(passed.any(-1), passed.argmax(-1), last)
        mass, top = (x[jnp.arange(rows), index] for x in (masses, cumulative))
        return index, 1 - (top - point[:, 0]) / mass

    outer, share = invert(blocks.sum(-1), jnp.where(greedy, 0, uniforms))
    inner, _ = invert(blocks[jnp.arange(rows), outer], share)
    return outer * block + inner
