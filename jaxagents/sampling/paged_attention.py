"""Attends over a pool of pages, with fused kernels that read them in place.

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

from jaxagents.models.buckets import ceil_div
from jaxagents.models.kernels import Kernels, Partial, plain
from jaxagents.models.softmax import fold_heads, unfold_heads
from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.pool import LayerPool, PoolInPages, Span, Tokens, in_sight, tokens_in

TOGETHER = 8
"""The most rows that read a prefix together."""


class Tables(NamedTuple):
    """Lists reads, each of the first tokens of some pages. A read of length 0 is padding."""

    pages: Any  # [reads, width]
    lengths: Any  # [reads]


class DecodingReads(NamedTuple):
    """Splits what each decoding row reads into its group's shared prefix, and the rest."""

    common: Tables  # One for each group of rows.
    members: Any  # [groups, TOGETHER]: rows
    seats: Any  # [rows]: each row's index in the flattened `members`
    alone: Any  # [rows, width]: the pages after those that its group reads
    skipped: Any  # [rows]: the tokens that its group reads
    paths: Any  # [rows, width]: all its pages


@dataclass(frozen=True, kw_only=True)
class PagedAttention(PoolInPages):
    """Computes the sampler's attention on a device with fused kernels."""

    kernels: Kernels

    def plan_prefill(self, tiles: Sequence[Sequence[Span]], count: int) -> Tables:
        """Returns the read of each tile, which is all of its prompt before the tile."""
        lengths = np.zeros(count, np.int32)
        lengths[: len(tiles)] = [span.start for (span,) in tiles]
        return Tables(self.page_table([span.call.held.prefix for (span,) in tiles], count), lengths)

    def plan_decoding(self, calls: Sequence[LiveCall], rows: int, steps: int) -> DecodingReads:
        """Groups rows by their shared pages, and returns what groups and rows each read."""
        paths = [call.held.pages for call in calls]
        table = self.page_table(paths, rows)
        count = max(rows // 2, 1)  # A group has at least two rows.
        common = Tables(self.page_table([], count), np.zeros(count, np.int32))
        members = np.zeros((count, TOGETHER), np.int32)
        seats, skipped = np.zeros((2, rows), np.int32)
        for index, (group, pages) in enumerate(_groups(table[: len(calls)])):
            common.pages[index] = table[group[0]]
            common.lengths[index] = skipped[group] = pages * self.page
            members[index, : len(group)] = group
            seats[group] = index * TOGETHER + np.arange(len(group))
        rest = [path[n // self.page :] for path, n in zip(paths, skipped.tolist(), strict=False)]
        return DecodingReads(common, members, seats, self.page_table(rest, rows), skipped, table)

    def attend_on_device(
        self, q: jax.Array, k: jax.Array, v: jax.Array, pool: LayerPool, tokens: Tokens, window: int
    ) -> Partial:
        """Attends to each token's recent keys and to its earlier ones, and merges the two."""
        reads = tokens.reads
        if 0 < window < self.max_length:
            return self._in_window(window, q, k, v, pool, tokens)
        if isinstance(reads, DecodingReads):
            lengths = tokens.positions + 1 - reads.skipped
            recent = _in_rows(self._read(q[:, None], pool, Tables(reads.alone, lengths)))
            out, log_total = _in_rows(self._read(q[reads.members], pool, reads.common))
            return _merge(recent, (out[reads.seats], log_total[reads.seats]), reads.skipped > 0)
        q, k, v = (x.reshape(-1, self.tile, *x.shape[1:]) for x in (q, k, v))
        recent = _in_rows(self.kernels.attend_causal(q, k, v))
        earlier = _in_rows(self._read(q, pool, reads))
        return _merge(recent, earlier, jnp.repeat(reads.lengths, self.tile) > 0)

    def _in_window(
        self, window: int, q: jax.Array, k: jax.Array, v: jax.Array, pool: LayerPool, tokens: Tokens
    ) -> Partial:
        """Attends within a sliding window: by kernel to whole pages, and plainly to the edges."""
        page = self.page
        decoding = isinstance(tokens.reads, DecodingReads)
        rows = 1 if decoding else self.tile
        paths, starts = (tokens.reads.paths, tokens.positions) if decoding else tokens.reads
        q, k, v = (x.reshape(-1, rows, *x.shape[1:]) for x in (q, k, v))

        def pages_from(first: jax.Array, count: int) -> jax.Array:
            return jnp.take_along_axis(paths, first[:, None] + jnp.arange(count), 1, mode="clip")

        # Every row of a read sees the tokens from page `inner` to the read's start.
        inner = jnp.maximum(ceil_div(jnp.minimum(starts + rows - window, starts), page), 0)
        lengths = starts - inner * page
        whole = self._read(q, pool, Tables(pages_from(inner, window // page + 1), lengths))
        # The `count` pages before those hold what only some rows see.
        count = ceil_div(rows - 1, page) + 1
        first = jnp.maximum(inner - count, 0)
        edge = first[:, None] * page + jnp.arange(count * page)
        positions = starts[:, None] + jnp.arange(rows)
        is_unread = edge < jnp.minimum(inner * page, starts)[:, None]
        edge = jnp.where(is_unread, edge, self.max_length + rows)  # No row sees that position.
        behind = positions[..., None] - jnp.concatenate([edge, positions], 1)[:, None]
        k, v = (
            jnp.concatenate([tokens_in(x, pages_from(first, count)), new], 1)
            for x, new in zip(pool, (k, v), strict=True)
        )
        edges = plain.attend(q, k, v, in_sight(behind, window))
        return _merge(_in_rows(edges), _in_rows(whole), jnp.repeat(lengths > 0, rows))

    def _read(self, q: jax.Array, pool: LayerPool, tables: Tables) -> Partial:
        """Runs the paged kernel on `q` [reads, rows, heads, size]. The results have those axes."""
        folded = fold_heads(q, pool.keys.shape[1])
        lengths = jnp.maximum(tables.lengths, 1)
        out, log_total = self.kernels.attend_paged(folded, *pool, tables.pages, lengths)
        return unfold_heads(out, q.shape[1]), unfold_heads(log_total, q.shape[1])


def _in_rows(part: Partial) -> Partial:
    """Joins the first two axes, to [tokens, heads, ...]."""
    return jax.lax.collapse(part[0], 0, 2), jax.lax.collapse(part[1], 0, 2)


def _merge(recent: Partial, earlier: Partial, has_earlier: jax.Array) -> Partial:
    """Returns attention over the keys of both parts. `has_earlier` is [tokens]."""
    share = jnp.where(has_earlier[:, None, None], jax.nn.sigmoid(earlier[1] - recent[1]), 0)
    out = (recent[0] * (1 - share) + earlier[0] * share).astype(recent[0].dtype)
    return out, jnp.where(
        has_earlier[:, None, None], jnp.logaddexp(recent[1], earlier[1]), recent[1]
    )


def _groups(table: np.ndarray) -> list[tuple[list[int], int]]:
    """Returns groups of rows, each with how many first pages its rows share.

    In sorted order, rows with a common prefix are neighbours. Dynamic programming then cuts that
    order into the groups that save the most reads.
    """
    order = sorted(range(len(table)), key=lambda row: table[row].tobytes())
    # Two rows always differ somewhere, as each has a page of its own.
    with_next = (table[order[:-1]] != table[order[1:]]).argmax(1).tolist()
    best = [(0, 0, 0)]  # For the first n rows: pages saved, and the last group's start and pages.
    for stop in range(1, len(order) + 1):
        choice = (best[-1][0], stop - 1, 0)
        pages = table.shape[1]
        for start in range(stop - 2, max(stop - TOGETHER, 0) - 1, -1):
            if not (pages := min(pages, with_next[start])):
                break
            choice = max(choice, (best[start][0] + pages * (stop - start - 1), start, pages))
        best.append(choice)
    stops = [len(order)]
    while stops[-1]:
        stops.append(best[stops[-1]][1])
    return [(order[a:b], best[b][2]) for b, a in pairwise(stops) if b - a > 1]
