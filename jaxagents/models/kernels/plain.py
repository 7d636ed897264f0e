"""Implements the kernels in plain JAX, which runs anywhere."""

import jax
import jax.numpy as jnp

from jaxagents.models.buckets import ceil_div
from jaxagents.models.kernels import Kernels, Partial
from jaxagents.models.products import precision_for
from jaxagents.models.softmax import Softmax, dot, fold_heads, masked_scores, unfold_heads


def masked(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, lengths: jax.Array
) -> jax.Array:
    """Computes `Kernels.attend_masked`."""
    return attend(q, k, v, mask & (jnp.arange(k.shape[1]) < lengths[:, None, None]))[0]


def causal(q: jax.Array, k: jax.Array, v: jax.Array) -> Partial:
    """Computes `Kernels.attend_causal`."""
    return attend(q, k, v, jnp.tri(q.shape[1], dtype=bool)[None])


def attend(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> Partial:
    """Attends to the keys in `mask` [batch, rows, keys]. All the scores exist at once.

    The shapes are those of `Kernels.attend_masked`, and the log-sum-exp is [batch, rows, heads, 1].
    """
    kv_heads = k.shape[2]
    queries, keys, values = (fold_heads(x, kv_heads) for x in (q, k, v))
    visible = jnp.repeat(mask, q.shape[2] // kv_heads, axis=1)[:, None]
    scores = masked_scores(queries, keys, visible)
    peak = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
    weights = jnp.exp(scores - peak)
    sums = Softmax(peak, weights.sum(-1, keepdims=True), dot("...qk,...kd->...qd", weights, values))
    out, log_total = sums.result(q.dtype)
    return unfold_heads(out, q.shape[1]), unfold_heads(log_total, q.shape[1])


def paged(
    q: jax.Array, keys: jax.Array, values: jax.Array, table: jax.Array, lengths: jax.Array
) -> Partial:
    """Computes `Kernels.attend_paged` in a loop over the pages, which suits only a CPU."""
    page = keys.shape[2]

    def read_page(index: jax.Array, softmax: Softmax) -> Softmax:
        visible = index * page + jnp.arange(page) < lengths[:, None, None, None]
        return softmax.add(q, keys[table[:, index]], values[table[:, index]], visible)

    pages = ceil_div(lengths.max(), page)
    return jax.lax.fori_loop(0, pages, read_page, Softmax.empty(q)).result(q.dtype)


def grouped(x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    """Computes a `GroupedProduct` as one batched product of blocks of rows.

    Each group is padded to whole blocks of the mean group's size, which at most doubles the rows.
    """
    rows = len(x)
    block = ceil_div(rows, len(sizes))
    blocks = jnp.arange(min(rows, rows // block + len(sizes)))
    ends = sizes.cumsum()
    block_ends = ceil_div(sizes, block).cumsum()
    shifts = (block_ends + -sizes // block) * block - (ends - sizes)  # The padding before a group.
    owners = jnp.minimum((blocks[:, None] >= block_ends).sum(1), len(sizes) - 1)
    padded = x.at[(blocks * block - shifts[owners])[:, None] + jnp.arange(block)].get(mode="clip")
    out = jnp.einsum("bri,boi->bro", padded, weights[owners], precision=precision_for(x.dtype))
    places = jnp.arange(rows) + shifts[(jnp.arange(rows)[:, None] >= ends).sum(1)]
    return jax.lax.collapse(out, 0, 2).at[places].get(unique_indices=True)


PLAIN = Kernels("plain", masked, causal, paged)
