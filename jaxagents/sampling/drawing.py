"""From a row's logits to its next token."""

import jax
import jax.numpy as jnp


def truncated(
    logits: jax.Array, top_k: jax.Array, top_p: jax.Array, candidates: int
) -> tuple[jax.Array, jax.Array]:
    """Logits without the tokens that are cut off, and the probability that the others had.

    As in transformers, top-p follows top-k and ties stay. A row's `top_k` is 0 or at most
    `candidates`, and a row with only a `top_p` needs the whole vocabulary among them.
    """
    best = jax.lax.top_k(logits, min(candidates, logits.shape[1]))[0]
    in_k = (jnp.arange(best.shape[1]) < top_k[:, None]) | (top_k[:, None] == 0)
    shares = jax.nn.softmax(best, where=in_k)
    kept = in_k & ((shares.cumsum(-1) - shares < top_p[:, None]) | (top_p[:, None] == 1))
    least = jnp.where((top_k > 0) | (top_p < 1), jnp.where(kept, best, jnp.inf).min(-1), -jnp.inf)
    cut = jnp.where(logits >= least[:, None], logits, -jnp.inf)
    return cut, jnp.exp(jax.nn.logsumexp(cut, -1) - jax.nn.logsumexp(logits, -1))


def draw(logits: jax.Array, uniforms: jax.Array, greedy: jax.Array) -> jax.Array:
    """Inverts the distribution function, first over blocks of tokens and then within one.

    That takes one random number for each row, where Gumbel noise takes one for each token. A
    greedy row gets the first of its likeliest tokens.
    """
    rows, size = logits.shape
    block = int(size**0.5) + 1
    shifted = logits - logits.max(-1, keepdims=True)
    weights = jnp.where(greedy[:, None], shifted == 0, jnp.exp(shifted))
    blocks = jnp.pad(weights, ((0, 0), (0, -size % block))).reshape(rows, -1, block)

    def invert(masses: jax.Array, share: jax.Array) -> tuple[jax.Array, jax.Array]:
        above = jnp.cumsum(masses, -1)
        point = share[:, None] * above[:, -1:]
        # Rounding must never land on a token with no mass.
        last = masses.shape[1] - 1 - jnp.argmax(masses[:, ::-1] > 0, -1)
        passed = (above > point) & (masses > 0)
        index = jnp.where(passed.any(-1), passed.argmax(-1), last)
        mass, top = (x[jnp.arange(rows), index] for x in (masses, above))
        return index, 1 - (top - point[:, 0]) / mass

    outer, share = invert(blocks.sum(-1), jnp.where(greedy, 0, uniforms))
    inner, _ = invert(blocks[jnp.arange(rows), outer], share)
    return outer * block + inner
