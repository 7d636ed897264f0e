"""The gated delta rule (Yang et al. 2024), a token at a time and a chunk at a time.

With a decay a and a rate b, each token makes the state `S = a S + b k (v - a S^T k)^T`, and reads
`S^T q`. All of it is in float32. Value heads are grouped by their key head, as [heads, sharing].
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxagents.models.architecture import DeltaNet
from jaxagents.models.products import precision_for


class DeltaInputs(NamedTuple):
    mixed: jax.Array  # [tokens, heads, channels]: queries, keys and values before the convolution
    taps: jax.Array  # [taps, heads, channels]
    rate: jax.Array  # [tokens, heads, sharing]
    log_decay: jax.Array  # [tokens, heads, sharing]


def wide_precision(dtype: Any) -> jax.lax.Precision:
    """For float32 products in a model of this type. A TPU's default would round to bfloat16."""
    return precision_for(dtype) or jax.lax.Precision.HIGH


def _convolved(delta: DeltaNet, history: jax.Array, taps: jax.Array) -> list[jax.Array]:
    """Queries, keys and values [n, heads, 1 or sharing, tokens, size] of all but the first few."""
    length = history.shape[1] - delta.taps + 1
    wide = history.astype(jnp.float32)
    mixed = jax.nn.silu(jnp.stack([wide[:, n : n + length] * t for n, t in enumerate(taps)]).sum(0))
    q, k, v = jnp.split(mixed, [delta.key_size, 2 * delta.key_size], axis=-1)
    q, k = (x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    v = v.reshape(*v.shape[:-1], delta.sharing, -1)
    parts = q[..., None, :] * delta.key_size**-0.5, k[..., None, :], v
    return [jnp.moveaxis(x, 1, -2) for x in parts]


def one_token(
    delta: DeltaNet, history: jax.Array, inputs: DeltaInputs, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each row's output and next state. `history` is [rows, taps, ...], and ends in its token."""
    q, k, v = _convolved(delta, history, inputs.taps)
    decay, rate = jnp.exp(inputs.log_decay)[..., None, None], inputs.rate[..., None, None]
    # Both are read in one pass over the old state.
    by_key, by_query = (decay * (x.mT * state).sum(-2, keepdims=True) for x in (k, q))
    new = rate * (v - by_key)
    out = by_query + (q * k).sum(-1, keepdims=True) * new
    return out[..., 0, :].astype(history.dtype), decay * state + k.mT * new


class Step(NamedTuple):
    """What some tokens do to a state: `S = fade S + keys^T (values - erased S)`."""

    fade: jax.Array
    keys: jax.Array
    values: jax.Array
    erased: jax.Array

    def __call__(self, state: jax.Array) -> jax.Array:
        return self.fade * state + self.keys.mT @ (self.values - self.erased @ state)


class Chunks(NamedTuple):
    """All that does not depend on the state before a chunk: [n, heads, sharing, tokens, ...].

    Products here take their precision from `jax.default_matmul_precision`.
    """

    keys: jax.Array
    values: jax.Array
    erased: jax.Array
    log_fade: jax.Array
    queries: jax.Array
    scores: jax.Array

    @classmethod
    def of(cls, delta: DeltaNet, history: jax.Array, inputs: DeltaInputs) -> "Chunks":
        """`history` is [n, taps - 1 + tokens, ...], and the gates are [n, tokens, ...]."""
        q, k, v = _convolved(delta, history, inputs.taps)
        rate, log_decay = (jnp.moveaxis(x, 1, -1)[..., None] for x in inputs[2:])
        log_fade, causal = log_decay.cumsum(-2), jnp.tri(q.shape[-2], dtype=bool)
        fades = jnp.exp(jnp.where(causal, log_fade - log_fade.mT, -jnp.inf))
        solved = _unit_inverse(jnp.tril(rate * fades * (k @ k.mT), -1))
        values, erased = solved @ (rate * v), solved @ (rate * jnp.exp(log_fade) * k)
        return cls(k, values, erased, log_fade, q, fades * (q @ k.mT))

    def outputs(self, states: jax.Array) -> jax.Array:
        """[n * tokens, heads, sharing, size], given the state before each chunk."""
        own = self.scores @ (self.values - self.erased @ states)
        out = jnp.exp(self.log_fade) * (self.queries @ states) + own
        return jax.lax.collapse(jnp.moveaxis(out, -2, 1), 0, 2)

    def step(self, lengths: jax.Array) -> Step:
        """Of each chunk's first tokens. A length of 0 gives an empty state."""
        index, lengths = jnp.arange(self.keys.shape[-2])[:, None], lengths.reshape(-1, 1, 1, 1, 1)
        last = jnp.where(index == lengths - 1, self.log_fade, 0).sum(-2, keepdims=True)
        fades = jnp.exp(jnp.where(index < lengths, last - self.log_fade, -jnp.inf))
        return Step(jnp.exp(last) * (lengths > 0), self.keys * fades, self.values, self.erased)


@jax.custom_jvp
def _unit_inverse(lower: jax.Array) -> jax.Array:
    """Of 1 plus a strictly lower triangle, by doubling the inverted blocks. It has no loop."""
    index = jnp.arange(lower.shape[-1])
    apart = index[:, None] ^ index
    inverse = jnp.eye(len(index)) - jnp.where(apart == 1, lower, 0)
    for level in range(1, (len(index) - 1).bit_length()):
        inverse -= inverse @ jnp.where(apart >> level == 1, lower, 0) @ inverse
    return inverse


@_unit_inverse.defjvp
def _unit_inverse_change(given: tuple, changes: tuple) -> tuple[jax.Array, jax.Array]:
    inverse = _unit_inverse(*given)
    return inverse, -inverse @ changes[0] @ inverse
