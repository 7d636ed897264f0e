"""Attention over a pool of pages, around kernels that read them in place.

Every token attends in two parts, which are merged by their log-sum-exp. In a prefill, a tile of one
prompt reads the pages before it, and itself causally. In decoding, rows that begin with the same
pages read those together, so that they leave memory once, and each row reads the rest alone.

The kernels have no sliding window. So with one, they read the pages that are wholly inside it, and
plain code takes the few tokens at its edges.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents.models.kernels import Kernels, Partial, plain
from jaxagents.models.softmax import fold_heads, unfold_heads
from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.pages import PoolInPages, tokens_in
from jaxagents.sampling.pool import LayerPool, Span, Tokens, in_sight

TOGETHER = 8
"""The most rows that read a prefix together."""


class Tables(NamedTuple):
    """Several reads, each of the first tokens of some pages. One of length 0 is padding."""

    pages: Any  # [reads, width]
    lengths: Any  # [reads]


class DecodingReads(NamedTuple):
    common: Tables  # One for each group of rows.
    members: Any  # [groups, TOGETHER]: rows
    seats: Any  # [rows]: each row's index in the flattened `members`
    own: Any  # [rows, width]: the pages after those that its group reads
    skipped: Any  # [rows]: the tokens that its group reads
    paths: Any  # [rows, width]: all its pages


@dataclass(frozen=True, kw_only=True)
class PagedAttention(PoolInPages):
    """The sampler's attention on a device with fused kernels."""

    kernels: Kernels

    def plan_prefill(self, tiles: Sequence[Sequence[Span]], count: int) -> Tables:
        lengths = np.zeros(count, np.int32)
        lengths[: len(tiles)] = [span.start for (span,) in tiles]
        return Tables(self._table([span.call.held.prefix for (span,) in tiles], count), lengths)

    def plan_decoding(self, calls: Sequence[LiveCall], rows: int, steps: int) -> DecodingReads:
        paths = [call.held.pages for call in calls]
        table, count = self._table(paths, rows), max(rows // 2, 1)
        common = Tables(self._table([], count), np.zeros(count, np.int32))
        members = np.zeros((count, TOGETHER), np.int32)
        seats, skipped = np.zeros((2, rows), np.int32)
        for index, (group, pages) in enumerate(_groups(table[: len(calls)])):
            common.pages[index] = table[group[0]]
            common.lengths[index] = skipped[group] = pages * self.page
            members[index, : len(group)] = group
            seats[group] = index * TOGETHER + np.arange(len(group))
        own = [path[n // self.page :] for path, n in zip(paths, skipped.tolist(), strict=False)]
        return DecodingReads(common, members, seats, self._table(own, rows), skipped, table)

    def _attend_on_device(
        self, q: jax.Array, k: jax.Array, v: jax.Array, pool: LayerPool, tokens: Tokens, window: int
    ) -> jax.Array:
        reads = tokens.reads
        if 0 < window < self.max_length:
            return self._in_window(window, q, k, v, pool, tokens)
        if isinstance(reads, DecodingReads):
            lengths = tokens.positions + 1 - reads.skipped
            own = _in_rows(self._read(q[:, None], pool, Tables(reads.own, lengths)))
            out, log_total = _in_rows(self._read(q[reads.members], pool, reads.common))
            earlier, counts = (out[reads.seats], log_total[reads.seats]), reads.skipped
        else:
            q, k, v = (x.reshape(-1, self.tile, *x.shape[1:]) for x in (q, k, v))
            own = _in_rows(self.kernels.causal(q, k, v))
            earlier = _in_rows(self._read(q, pool, reads))
            counts = jnp.repeat(reads.lengths, self.tile)
        return _merge(own, earlier, counts > 0)

    def _in_window(
        self, window: int, q: jax.Array, k: jax.Array, v: jax.Array, pool: LayerPool, tokens: Tokens
    ) -> jax.Array:
        reads, page = tokens.reads, self.page
        decoding = isinstance(reads, DecodingReads)
        rows, paths = (1, reads.paths) if decoding else (self.tile, reads.pages)
        starts = tokens.positions if decoding else reads.lengths
        q, k, v = (x.reshape(-1, rows, *x.shape[1:]) for x in (q, k, v))

        def pages_from(first: jax.Array, count: int) -> jax.Array:
            return jnp.take_along_axis(paths, first[:, None] + jnp.arange(count), 1, mode="clip")

        # Every row of a read sees the tokens from page `inner` to the read's start.
        inner = jnp.maximum(-(-jnp.minimum(starts + rows - window, starts) // page), 0)
        lengths = starts - inner * page
        whole = self._read(q, pool, Tables(pages_from(inner, window // page + 1), lengths))
        count = -(-(rows - 1) // page) + 1
        first = jnp.maximum(inner - count, 0)
        edge = first[:, None] * page + jnp.arange(count * page)
        own = starts[:, None] + jnp.arange(rows)
        edge = jnp.where(
            edge < jnp.minimum(inner * page, starts)[:, None], edge, self.max_length + rows
        )
        behind = own[..., None] - jnp.concatenate([edge, own], 1)[:, None]
        k, v = (
            jnp.concatenate([tokens_in(x, pages_from(first, count)), new], 1)
            for x, new in zip(pool, (k, v), strict=True)
        )
        edges = plain.attend(q, k, v, in_sight(behind, window))
        return _merge(_in_rows(edges), _in_rows(whole), jnp.repeat(lengths > 0, rows))

    def _read(self, q: jax.Array, pool: LayerPool, tables: Tables) -> Partial:
        """Queries and results are [reads, rows, heads, ...]."""
        folded = fold_heads(q, pool.keys.shape[1])
        out, log_total = self.kernels.paged(
            folded, *pool, tables.pages, jnp.maximum(tables.lengths, 1)
        )
        return unfold_heads(out, q.shape[1]), unfold_heads(log_total, q.shape[1])


def _in_rows(part: Partial) -> Partial:
    return jax.lax.collapse(part[0], 0, 2), jax.lax.collapse(part[1], 0, 2)


def _merge(own: Partial, earlier: Partial, has_earlier: jax.Array) -> jax.Array:
    share = jnp.where(has_earlier[:, None, None], jax.nn.sigmoid(earlier[1] - own[1]), 0)
    return (own[0] * (1 - share) + earlier[0] * share).astype(own[0].dtype)


def _groups(table: np.ndarray) -> list[tuple[list[int], int]]:
    """Groups of rows and how many first pages they have in common, chosen to save the most reads.

    In sorted order, rows with a common prefix are neighbours.
    """
    order = sorted(range(len(table)), key=lambda row: table[row].tobytes())
    # Two rows always differ somewhere, as each has a page of its own.
    with_next = (table[order[:-1]] != table[order[1:]]).argmax(1).tolist()
    best = [(0, 0, 0)]  # For the first n rows: pages saved, and the last group's start and pages.
    for stop in range(1, len(order) + 1):
        choice, pages = (best[-1][0], stop - 1, 0), table.shape[1]
        for start in range(stop - 2, max(stop - TOGETHER, 0) - 1, -1):
            if not (pages := min(pages, with_next[start])):
                break
            choice = max(choice, (best[start][0] + pages * (stop - start - 1), start, pages))
        best.append(choice)
    stops = [len(order)]
    while stops[-1]:
        stops.append(best[stops[-1]][1])
    return [(order[a:b], best[b][2]) for b, a in pairwise(stops) if b - a > 1]
