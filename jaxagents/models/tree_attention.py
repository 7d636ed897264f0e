"""Computes attention over a trie of tokens that is laid out depth first.

Token i sees token j when `j <= i < ends[j]`, where `ends[j]` is the end of j's subtree. A sliding
window counts depth in the trie. Work goes block by block with a running softmax, and visits only
blocks that hold an ancestor. No tokens x tokens array exists, forward or backward.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxagents.models.kernels import Partial
from jaxagents.models.layer import KEPT, Attend
from jaxagents.models.softmax import (
    Softmax,
    dot,
    fold_heads,
    masked_scores,
    unfold_heads,
    with_sinks,
)


class TreeAttention(Protocol):
    """Lays out the attention of a pack. It must hash, as it is part of a compiled program."""

    def __call__(self, ends: jax.Array, positions: jax.Array, depth: int | None = None) -> Attend:
        """Returns the layers' attention for `ends` and `positions`, each [tries, tokens]."""

    def depth_bucket(self, depth: int) -> int | None:
        """Returns the `depth` to give for a pack whose longest call has so many tokens.

        Each value is a compiled program. It is None if one program suits all packs.
        """


@dataclass(frozen=True)
class BlockwiseAttention:
    """Computes the update's attention on a CPU, in loops whose lengths depend on the data."""

    block: int

    def __call__(self, ends: jax.Array, positions: jax.Array, depth: int | None = None) -> Attend:
        """Returns the layers' attention. It has no use for `depth`."""
        return tree_attention(ends, positions, math.gcd(self.block, ends.shape[1]))

    def depth_bucket(self, depth: int) -> None:
        """Returns None, as one program suits all packs."""


class _Blocks(NamedTuple):
    """Describes the tries in blocks of tokens, and says which blocks each block must visit."""

    ends: jax.Array  # [blocks, batch, block]
    depths: jax.Array  # [blocks, batch, block]
    needed: jax.Array  # [blocks, blocks]: for each query block, its key blocks come first
    counts: jax.Array  # [blocks]: how many key blocks each query block needs
    window: Any = None

    def visible(self, query_block: jax.Array, key_block: jax.Array, rows: int) -> jax.Array:
        """Returns the mask [batch, 1, rows, block] between two blocks. `rows` has folded heads."""
        block = self.ends.shape[-1]
        i = (query_block * block + jnp.arange(rows) // (rows // block))[:, None]
        j = key_block * block + jnp.arange(block)
        visible = (j <= i) & (i < self.ends[key_block][:, None, None, :])
        if self.window is None:
            return visible
        depths = jnp.repeat(self.depths[query_block], rows // block, axis=1)[:, None, :, None]
        return visible & (depths - self.depths[key_block][:, None, None, :] < self.window)


def tree_attention(ends: jax.Array, positions: jax.Array, block: int) -> Attend:
    """Returns the attention for a batch of packed tries.

    `ends` and `positions` are [batch, tokens], and `block` divides the tokens.
    """
    batch, tokens = ends.shape
    ends = ends.ravel()
    index = jnp.arange(tokens // block)

    def in_blocks(x: jax.Array) -> jax.Array:
        return jnp.swapaxes(x.reshape(batch, -1, block, *x.shape[1:]), 0, 1)

    reach = in_blocks(ends).max((1, 2))
    needed = (index <= index[:, None]) & (reach > index[:, None] * block)
    depths = in_blocks(positions.ravel())
    blocks = _Blocks(in_blocks(ends), depths, jnp.argsort(~needed, axis=1), needed.sum(1))

    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array, window: Any = None, sinks: Any = None
    ) -> jax.Array:
        folded = (fold_heads(in_blocks(x), k.shape[1]) for x in (q, k, v))
        out, log_total = _attend(*folded, blocks._replace(window=window))
        out = with_sinks(unfold_heads(out, block), unfold_heads(log_total, block), sinks)
        return jnp.swapaxes(out, 0, 1).reshape(q.shape)

    return attend


@jax.custom_vjp
def _attend(q: jax.Array, k: jax.Array, v: jax.Array, blocks: _Blocks) -> Partial:
    """Attends in blocks. Arrays are [blocks, batch, kv_heads, rows, size], with folded heads."""
    return _forward(q, k, v, blocks)[0]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, blocks: _Blocks) -> tuple[Partial, tuple]:
    def query_block(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        queries = q[i]

        def key_block(n: jax.Array, softmax: Softmax) -> Softmax:
            j = blocks.needed[i, n]
            return softmax.add(queries, k[j], v[j], blocks.visible(i, j, q.shape[-2]))

        softmax = jax.lax.fori_loop(0, blocks.counts[i], key_block, Softmax.empty(queries))
        return softmax.result(q.dtype)

    kept = jax.lax.map(query_block, jnp.arange(len(q)))
    out, log_total = jax.tree.map(partial(checkpoint_name, name=KEPT), kept)
    return (out, log_total), (q, k, v, blocks, out, log_total)


def _backward(saved: tuple, d_results: Partial) -> tuple:
    q, k, v, blocks, out, log_total = saved
    d_out, d_log_total = d_results
    # The log-sum-exp's gradient reaches each score in proportion to its weight, as the mean's does.
    mean_d_weights = dot("...d,...d->...", d_out, out)[..., None] - d_log_total

    def query_block(d_kv: tuple, i: jax.Array) -> tuple[tuple, jax.Array]:
        queries = q[i]
        d_block = d_out[i]
        # Transposed once here, or a CPU takes a slower kernel for every key block.
        queries_t, d_block_t = queries.mT, d_block.mT

        def key_block(n: jax.Array, grads: tuple) -> tuple:
            dq, dk, dv = grads
            j = blocks.needed[i, n]
            scores = masked_scores(queries, k[j], blocks.visible(i, j, q.shape[-2]))
            weights = jnp.exp(scores - log_total[i])
            d_weights = dot("bhqd,bhkd->bhqk", d_block, v[j])
            d_scores = weights * (d_weights - mean_d_weights[i]) * q.shape[-1] ** -0.5
            return (
                dq + dot("bhqk,bhkd->bhqd", d_scores, k[j]),
                dk.at[j].add(dot("bhdq,bhqk->bhdk", queries_t, d_scores.astype(q.dtype))),
                dv.at[j].add(dot("bhdq,bhqk->bhdk", d_block_t, weights.astype(q.dtype))),
            )

        start = (jnp.zeros(queries.shape, jnp.float32), *d_kv)
        dq, dk, dv = jax.lax.fori_loop(0, blocks.counts[i], key_block, start)
        return (dk, dv), dq

    zeros = jnp.zeros(k.mT.shape, jnp.float32)
    (dk, dv), dq = jax.lax.scan(query_block, (zeros, zeros), jnp.arange(len(q)))
    return dq.astype(q.dtype), dk.mT.astype(k.dtype), dv.mT.astype(v.dtype), None


_attend.defvjp(_forward, _backward)
