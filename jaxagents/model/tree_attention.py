"""Attention over a trie of tokens laid out depth first.

Token i sees token j when `j <= i < ends[j]`, where `ends[j]` is the end of j's subtree. Work goes
block by block with a running softmax (Dao et al. 2022), and visits only blocks that hold a
visible pair. No tokens x tokens array exists, forward or backward.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxagents.model.decoder import KEPT, Attend, precision_for

_HIDDEN = -1e30


class Softmax(NamedTuple):
    """A softmax-weighted sum in progress, over the keys seen so far."""

    peak: jax.Array
    total: jax.Array
    weighted: jax.Array

    @classmethod
    def empty(cls, q: jax.Array) -> "Softmax":
        peak = jnp.full((*q.shape[:-1], 1), _HIDDEN, jnp.float32)
        return cls(peak, jnp.zeros_like(peak), jnp.zeros(q.shape, jnp.float32))

    def add(self, q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> "Softmax":
        """Takes in more keys. Hidden ones count only until a visible one outweighs them."""
        scores = _scores(q, k, visible)
        peak = jnp.maximum(self.peak, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        return Softmax(
            peak,
            self.total * fade + weights.sum(-1, keepdims=True),
            self.weighted * fade + _dot("bhqk,bhkd->bhqd", weights, v),
        )


def _dot(pattern: str, a: jax.Array, b: jax.Array) -> jax.Array:
    precision = precision_for(b.dtype)
    return jnp.einsum(
        pattern, a.astype(b.dtype), b, precision=precision, preferred_element_type=jnp.float32
    )


def _scores(q: jax.Array, k: jax.Array, visible: jax.Array) -> jax.Array:
    return jnp.where(visible, _dot("bhqd,bhkd->bhqk", q, k) * q.shape[-1] ** -0.5, _HIDDEN)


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


class _Blocks(NamedTuple):
    ends: jax.Array  # [blocks, batch, block]
    needed: jax.Array  # [blocks, blocks]: for each query block, its key blocks come first
    counts: jax.Array  # [blocks]

    def visible(self, query_block: jax.Array, key_block: jax.Array, rows: int) -> jax.Array:
        block = self.ends.shape[-1]
        i = (query_block * block + jnp.arange(rows) // (rows // block))[:, None]
        j = key_block * block + jnp.arange(block)
        return (j <= i) & (i < self.ends[key_block][:, None, None, :])


def tree_attention(ends: jax.Array, block: int) -> Attend:
    """Attention for a batch of packed tries. `ends` is [batch, tokens]; `block` divides tokens."""
    batch, tokens = ends.shape
    ends = ends.ravel()
    index = jnp.arange(tokens // block)

    def in_blocks(x: jax.Array) -> jax.Array:
        return jnp.swapaxes(x.reshape(batch, -1, block, *x.shape[1:]), 0, 1)

    reach = in_blocks(ends).max((1, 2))
    needed = (index <= index[:, None]) & (reach > index[:, None] * block)
    blocks = _Blocks(in_blocks(ends), jnp.argsort(~needed, axis=1), needed.sum(1))

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        folded = (fold_heads(in_blocks(x), k.shape[1]) for x in (q, k, v))
        out = unfold_heads(_attend(*folded, blocks), block)
        return jnp.swapaxes(out, 0, 1).reshape(q.shape)

    return attend


@jax.custom_vjp
def _attend(q: jax.Array, k: jax.Array, v: jax.Array, blocks: _Blocks) -> jax.Array:
    return _forward(q, k, v, blocks)[0]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, blocks: _Blocks) -> tuple[jax.Array, tuple]:
    def query_block(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        queries = q[i]

        def key_block(n: jax.Array, softmax: Softmax) -> Softmax:
            j = blocks.needed[i, n]
            return softmax.add(queries, k[j], v[j], blocks.visible(i, j, q.shape[-2]))

        done = jax.lax.fori_loop(0, blocks.counts[i], key_block, Softmax.empty(queries))
        return (done.weighted / done.total).astype(q.dtype), done.peak + jnp.log(done.total)

    kept = jax.lax.map(query_block, jnp.arange(len(q)))
    out, log_total = jax.tree.map(partial(checkpoint_name, name=KEPT), kept)
    return out, (q, k, v, blocks, out, log_total)


def _backward(saved: tuple, d_out: jax.Array) -> tuple:
    q, k, v, blocks, out, log_total = saved
    mean_gain = _dot("...d,...d->...", d_out, out)[..., None]

    def query_block(d_kv: tuple, i: jax.Array) -> tuple[tuple, jax.Array]:
        queries, d_block = q[i], d_out[i]
        # Transposed once here, or a CPU takes a slower kernel for every key block.
        queries_t, d_block_t = queries.mT, d_block.mT

        def key_block(n: jax.Array, grads: tuple) -> tuple:
            dq, dk, dv = grads
            j = blocks.needed[i, n]
            scores = _scores(queries, k[j], blocks.visible(i, j, q.shape[-2]))
            weights = jnp.exp(scores - log_total[i])
            gain = _dot("bhqd,bhkd->bhqk", d_block, v[j])
            d_scores = weights * (gain - mean_gain[i]) * q.shape[-1] ** -0.5
            return (
                dq + _dot("bhqk,bhkd->bhqd", d_scores, k[j]),
                dk.at[j].add(_dot("bhdq,bhqk->bhdk", queries_t, d_scores.astype(q.dtype))),
                dv.at[j].add(_dot("bhdq,bhqk->bhdk", d_block_t, weights.astype(q.dtype))),
            )

        start = (jnp.zeros(queries.shape, jnp.float32), *d_kv)
        dq, dk, dv = jax.lax.fori_loop(0, blocks.counts[i], key_block, start)
        return (dk, dv), dq

    zeros = jnp.zeros(k.mT.shape, jnp.float32)
    (dk, dv), dq = jax.lax.scan(query_block, (zeros, zeros), jnp.arange(len(q)))
    return dq.astype(q.dtype), dk.mT.astype(k.dtype), dv.mT.astype(v.dtype), None


_attend.defvjp(_forward, _backward)
