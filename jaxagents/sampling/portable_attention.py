"""Attends over a pool of pages with no fused kernel, in public JAX and with no loop.

A loop whose length depends on the data makes a GPU wait for the host at every turn. So the host
sizes each dispatch's reads by one of a few buckets, and the device does them all at once.

In a prefill, each tile copies out the pages of its prompt. In decoding, the pages of all rows are
one flat list, so a short row is not padded to the longest. Each page is scored by its row's
queries, and a row's pages are merged by their log-sum-exp.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents.models.buckets import ceil_div, fitting, length_buckets
from jaxagents.models.kernels import Partial, plain
from jaxagents.models.softmax import HIDDEN
from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.pool import LayerPool, PoolInPages, Span, Tokens, in_sight, tokens_in
from jaxagents.sampling.prefix_cache import SCRATCH


class PageList(NamedTuple):
    """Lists the pages that decoding reads, row after row. It ends in padding that no row merges."""

    pages: Any  # [entries]
    rows: Any  # [entries]: the row that reads each
    firsts: Any  # [rows]: each row's first entry


@dataclass(frozen=True)
class PortableAttention(PoolInPages):
    """Computes the sampler's attention without cuDNN's kernels, in float32, or as a fall back.

    A plan of no calls has the largest shapes, which is what `plan --compile` needs.
    """

    def plan_prefill(self, tiles: Sequence[Sequence[Span]], count: int) -> np.ndarray:
        """Returns [count, pages]: the pages of each tile's prompt."""
        longest = max((span.stop for (span,) in tiles), default=self.max_length)
        paths = [span.call.held.prefix for (span,) in tiles]
        return self.page_table(paths, count, fitting(longest, length_buckets(self.max_length)))

    def plan_decoding(self, calls: Sequence[LiveCall], rows: int, steps: int) -> PageList:
        """Returns the pages that each call will have filled after `steps`, padded to a bucket."""
        paths = [call.held.pages[: ceil_div(call.position + steps, self.page)] for call in calls]
        sizes = [rows * ceil_div(length, self.page) for length in length_buckets(self.max_length)]
        size = fitting(sum(map(len, paths)), sizes) if calls else max(sizes)
        pages = np.full(size, SCRATCH, np.int32)
        readers = np.zeros(size, np.int32)
        firsts = np.zeros(rows, np.int32)
        first = 0
        for row, path in enumerate(paths):
            pages[first : first + len(path)] = path
            readers[first : first + len(path)] = row
            firsts[row] = first
            first += len(path)
        return PageList(pages, readers, firsts)

    def attend_on_device(
        self, q: jax.Array, k: jax.Array, v: jax.Array, pool: LayerPool, tokens: Tokens, window: int
    ) -> Partial:
        """Attends to copies of each tile's pages in a prefill, and page by page in decoding."""
        if isinstance(tokens.reads, PageList):
            return self._decode(q, pool, tokens.positions, tokens.reads, window)
        keys, values = (tokens_in(x, tokens.reads) for x in pool)
        behind = tokens.positions.reshape(-1, self.tile, 1) - jnp.arange(keys.shape[1])
        tiles = q.reshape(-1, self.tile, *q.shape[1:])
        out, log_total = plain.attend(tiles, keys, values, in_sight(behind, window))
        return out.reshape(q.shape), jax.lax.collapse(log_total, 0, 2)

    def _decode(
        self, q: jax.Array, pool: LayerPool, positions: jax.Array, listed: PageList, window: int
    ) -> Partial:
        rows, _, size = q.shape
        depths = jnp.arange(len(listed.pages)) - listed.firsts[listed.rows]
        behind = (positions[listed.rows] - depths * self.page)[:, None] - jnp.arange(self.page)
        visible = in_sight(behind, window)[:, None]
        keys, values = (x.at[listed.pages].get(mode="promise_in_bounds") for x in pool)
        depth = jnp.arange(ceil_div(self.max_length, self.page))
        is_filled = depth * self.page <= positions[:, None]
        entries = listed.firsts[:, None] + depth * is_filled  # [rows, pages]

        # Each list has an array [entries, kv_heads, ...] for each query head of a key head.
        queries = jnp.unstack(q.reshape(rows, keys.shape[1], -1, 1, size)[listed.rows], axis=2)
        products = _sums([x.astype(jnp.float32) * keys for x in queries], axis=3)
        scores = [jnp.where(visible, x * size**-0.5, HIDDEN) for x in products]
        peaks = [x.max(-1, keepdims=True) for x in scores]
        weights = [jnp.exp(x - peak) for x, peak in zip(scores, peaks, strict=True)]
        of_page = _sums([x[..., None] * values for x in weights], axis=2)

        def share_of_row(peak: jax.Array, weights: jax.Array, out: jax.Array) -> jax.Array:
            """Returns what each page adds to its row. One behind the window adds zero."""
            rescale = jax.nn.softmax(peak[entries], axis=1, where=is_filled[..., None, None])
            total = (rescale * weights.sum(-1, keepdims=True)[entries]).sum(1, keepdims=True)
            return rescale / total * out[entries]

        def log_total(peak: jax.Array, weights: jax.Array) -> jax.Array:
            by_page = (peak + jnp.log(weights.sum(-1, keepdims=True)))[entries]
            return jax.nn.logsumexp(by_page, axis=1, where=is_filled[..., None, None])

        out = _sums(list(map(share_of_row, peaks, weights, of_page)), axis=1)
        log_totals = jnp.stack(list(map(log_total, peaks, weights)), axis=2).reshape(rows, -1, 1)
        return jnp.stack(out, axis=2).astype(q.dtype).reshape(q.shape), log_totals


def _sums(terms: list[jax.Array], axis: int) -> list[jax.Array]:
    """Sums each of the float32 `terms` over `axis`, all in one reduction.

    XLA fuses a gather of pages into such a reduction, and so reads each page once. For a matrix
    product, or a sum for each term, it first copies the pages, which moves three times the bytes.
    """
    zeros = [np.float32(0)] * len(terms)
    return jax.lax.reduce(terms, zeros, lambda a, b: list(map(jnp.add, a, b)), (axis,))
