"""Computes the gated delta rule (Yang et al. 2024), a token at a time and a chunk at a time.

With a decay a and a rate b, each token makes the state `S = a S + b k (v - a S^T k)^T`, and reads
`S^T q`. All of it is in float32. Value heads are grouped by their key head, as [heads, sharing],
so a state is [heads, sharing, key size, value size].
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxagents.models.architecture import DeltaNet


class DeltaInputs(NamedTuple):
    """Holds what a layer's projections give to the recurrence."""

    mixed: jax.Array  # [tokens, heads, channels]: queries, keys and values before the convolution
    taps: jax.Array  # [taps, heads, channels]: the convolution's weights
    rate: jax.Array  # [tokens, heads, sharing]
    log_decay: jax.Array  # [tokens, heads, sharing]


def state_precision(dtype: Any) -> str:
    """Returns the matmul precision of the float32 recurrence, in a model that computes in `dtype`.

    A TPU's default would round to bfloat16.
    """
    return "highest" if dtype == jnp.float32 else "high"


def _convolved(delta: DeltaNet, history: jax.Array, taps: jax.Array) -> list[jax.Array]:
    """Returns queries, keys and values, each [n, heads, 1 or sharing, tokens, size].

    `history` is [n, taps - 1 + tokens, heads, channels]. Its first tokens are only context.
    """
    length = history.shape[1] - delta.taps + 1
    history = history.astype(jnp.float32)
    terms = [history[:, n : n + length] * tap for n, tap in enumerate(taps)]
    mixed = jax.nn.silu(jnp.stack(terms).sum(0))
    q, k, v = jnp.split(mixed, [delta.key_size, 2 * delta.key_size], axis=-1)
    q, k = (x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    v = v.reshape(*v.shape[:-1], delta.sharing, -1)
    parts = q[..., None, :] * delta.key_size**-0.5, k[..., None, :], v
    return [jnp.moveaxis(x, 1, -2) for x in parts]


def one_token(
    delta: DeltaNet, history: jax.Array, inputs: DeltaInputs, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns each row's output [rows, heads, sharing, value size] and its next state.

    `history` is [rows, taps, heads, channels], and ends in the row's new token.
    """
    q, k, v = _convolved(delta, history, inputs.taps)
    decay = jnp.exp(inputs.log_decay)[..., None, None]
    rate = inputs.rate[..., None, None]
    # Both are read in one pass over the old state.
    by_key, by_query = (decay * (x.mT * state).sum(-2, keepdims=True) for x in (k, q))
    written = rate * (v - by_key)
    out = by_query + (q * k).sum(-1, keepdims=True) * written
    return out[..., 0, :].astype(history.dtype), decay * state + k.mT * written


class Transition(NamedTuple):
    """Holds what a chunk's tokens do to a state: `S = decay S + keys^T (values - erased S)`."""

    decay: jax.Array  # [n, heads, sharing, 1, 1]
    keys: jax.Array  # [n, heads, sharing, tokens, key size]
    values: jax.Array  # [n, heads, sharing, tokens, value size]
    erased: jax.Array  # [n, heads, sharing, tokens, key size]

    def __call__(self, state: jax.Array) -> jax.Array:
        """Returns the state after the tokens."""
        return self.decay * state + self.keys.mT @ (self.values - self.erased @ state)


class Chunks(NamedTuple):
    """Holds the terms of n chunks of tokens that do not depend on the state before each chunk.

    Products here take their precision from `jax.default_matmul_precision`.
    """

    keys: jax.Array  # [n, heads, 1, tokens, key size]
    values: jax.Array  # as in `Transition`
    erased: jax.Array  # as in `Transition`
    log_decay: jax.Array  # [n, heads, sharing, tokens, 1]: summed from the chunk's start
    queries: jax.Array  # [n, heads, 1, tokens, key size]
    scores: jax.Array  # [n, heads, sharing, tokens, tokens]: decayed, causal query-key products

    @classmethod
    def of(cls, delta: DeltaNet, history: jax.Array, inputs: DeltaInputs) -> "Chunks":
        """Computes the terms from `history` [n, taps - 1 + tokens, heads, channels].

        The rate and the decay in `inputs` must be [n, tokens, heads, sharing].
        """
        q, k, v = _convolved(delta, history, inputs.taps)
        rate = jnp.moveaxis(inputs.rate, 1, -1)[..., None]
        log_decay = jnp.moveaxis(inputs.log_decay, 1, -1)[..., None].cumsum(-2)
        causal = jnp.tri(q.shape[-2], dtype=bool)
        decays = jnp.exp(jnp.where(causal, log_decay - log_decay.mT, -jnp.inf))
        solved = _unit_inverse(jnp.tril(rate * decays * (k @ k.mT), -1))
        values = solved @ (rate * v)
        erased = solved @ (rate * jnp.exp(log_decay) * k)
        return cls(k, values, erased, log_decay, q, decays * (q @ k.mT))

    def outputs(self, states: jax.Array) -> jax.Array:
        """Returns [n * tokens, heads, sharing, value size], given the state before each chunk."""
        from_chunk = self.scores @ (self.values - self.erased @ states)
        out = jnp.exp(self.log_decay) * (self.queries @ states) + from_chunk
        return jax.lax.collapse(jnp.moveaxis(out, -2, 1), 0, 2)

    def transition(self, lengths: jax.Array) -> Transition:
        """Returns the effect of each chunk's first `lengths` [n] tokens. 0 empties the state."""
        index = jnp.arange(self.keys.shape[-2])[:, None]
        lengths = lengths.reshape(-1, 1, 1, 1, 1)
        last = jnp.where(index == lengths - 1, self.log_decay, 0).sum(-2, keepdims=True)
        to_end = jnp.exp(jnp.where(index < lengths, last - self.log_decay, -jnp.inf))
        decay = jnp.exp(last) * (lengths > 0)
        return Transition(decay, self.keys * to_end, self.values, self.erased)


@jax.custom_jvp
def _unit_inverse(lower: jax.Array) -> jax.Array:
    """Inverts the identity plus a strictly lower triangle.

    Each round doubles the size of the inverted diagonal blocks, so the program has no loop.
    """
    index = jnp.arange(lower.shape[-1])
    apart = index[:, None] ^ index
    inverse = jnp.eye(len(index)) - jnp.where(apart == 1, lower, 0)
    for level in range(1, (len(index) - 1).bit_length()):
        inverse -= inverse @ jnp.where(apart >> level == 1, lower, 0) @ inverse
    return inverse


@_unit_inverse.defjvp
def _unit_inverse_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    inverse = _unit_inverse(*primals)
    return inverse, -inverse @ tangents[0] @ inverse
