"""Attends over the KV pool on a CPU, in small chunks that suit its caches. A page is one token.

A query row is a prompt's token, or a live call. Rows go in tiles, and a tile reads the union of its
rows' prompts, so a prefix that they share is read once. A reply is seen by one row, which reads it
alone: in a tile, every other row would score it too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents.models.buckets import ceil_div, round_up
from jaxagents.models.kernels import Partial
from jaxagents.models.softmax import Softmax, fold_heads, unfold_heads
from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.pool import LayerPool, PoolAttention, Span, Tokens, in_sight
from jaxagents.sampling.prefix_cache import SCRATCH

CHUNK = 128
"""Slots that a tile reads at a time."""
REPLY_CHUNK = 32
"""Slots of its reply that a row reads at a time."""
_DECODE_TILE = 8


class Reads(NamedTuple):
    """Lists what each tile reads. A row sees the slots on its path that are no deeper than it."""

    slots: np.ndarray  # [tiles, capacity]
    depths: np.ndarray  # [tiles, capacity]
    on_path: np.ndarray  # [tiles, rows, capacity]
    chunks: np.ndarray  # []: how many chunks of the capacity are in use


class Replies(NamedTuple):
    """Lists what each live call reads alone: the tokens that decoding feeds to the model."""

    slots: np.ndarray  # [rows, capacity]
    starts: np.ndarray  # [rows]: the position of the first


_Tile = Sequence[tuple[np.ndarray, int]]
"""Runs of rows: the slots of a path from the root, and how many rows lie on it."""


@dataclass(frozen=True)
class TiledAttention(PoolAttention):
    """Computes the sampler's attention on a CPU. Its loops' trip counts depend on the data."""

    max_length: int
    """The longest prompt plus reply."""
    page: int = 1
    tile: int = 32

    def page_shape(self, kv_heads: int, size: int) -> tuple[int, ...]:
        """Returns [kv_heads, size], as a page is one token."""
        return kv_heads, size

    @property
    def _prefill_capacity(self) -> int:
        return round_up(4 * self.max_length, CHUNK)

    def cut(self, spans: Sequence[Span]) -> list[list[Span]]:
        """Cuts spans into tiles. A tile takes as many prompts as it has the capacity to read."""
        tiles: list[list[Span]] = []
        room = reads = 0
        for call, start, end in spans:
            while start < end:
                if room == 0 or reads + end > self._prefill_capacity:
                    tiles.append([])
                    room, reads = self.tile, 0
                stop = min(start + room, end)
                tiles[-1].append(Span(call, start, stop))
                room -= stop - start
                reads += stop
                start = stop
        return tiles

    def plan_prefill(self, tiles: Sequence[Sequence[Span]], count: int) -> tuple[Reads, None]:
        """Returns what each tile reads, and no replies."""
        paths = [[(c.held.prefix[:stop], stop - start) for c, start, stop in t] for t in tiles]
        return _plan_reads(paths, count, self.tile, self._prefill_capacity), None

    def plan_decoding(
        self, calls: Sequence[LiveCall], rows: int, steps: int
    ) -> tuple[Reads, Replies]:
        """Returns the prompts that each tile of rows reads, and each row's reply."""
        room = round_up(self.max_length, REPLY_CHUNK)
        replies = Replies(np.full((rows, room), SCRATCH, np.int32), np.zeros(rows, np.int32))
        for row, call in enumerate(calls):
            reply_slots = call.held.pages[call.held.shared :]
            replies.slots[row, : len(reply_slots)] = reply_slots
            replies.starts[row] = call.held.shared
        prompts = [(call.held.prefix, 1) for call in calls]
        tile = math.gcd(rows, _DECODE_TILE)
        tiles = [prompts[first : first + tile] for first in range(0, len(prompts), tile)]
        capacity = round_up(tile * self.max_length, CHUNK)
        return _plan_reads(tiles, rows // tile, tile, capacity), replies

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, pool: LayerPool, tokens: Tokens, window: int
    ) -> tuple[Partial, LayerPool]:
        """Writes `k` and `v`, reads the prompts by tile, and then in decoding each row's reply."""
        pool = LayerPool(pool.keys.at[tokens.slots].set(k), pool.values.at[tokens.slots].set(v))
        reads, replies = tokens.reads
        softmax = _read_in_tiles(q, pool, tokens.positions, reads, window)
        if replies is not None:
            softmax = _read_replies(q, pool, tokens, softmax, window)
        return softmax.result(q.dtype), pool


def _plan_reads(tiles: Sequence[_Tile], count: int, rows: int, capacity: int) -> Reads:
    """Returns the reads of `count` tiles of `rows` rows. Those not in `tiles` are padding."""
    slots, depths = np.zeros((2, count, capacity), np.int32)
    on_path = np.zeros((count, rows, capacity), bool)
    used = 1
    for index, tile in enumerate(tiles):
        union = np.unique(np.concatenate([path for path, _ in tile]))
        slots[index, : len(union)] = union
        used = max(used, len(union))
        row = 0
        for path, run in tile:
            columns = np.searchsorted(union, path)
            depths[index, columns] = np.arange(len(path))
            on_path[index, row : row + run, columns] = True
            row += run
    return Reads(slots, depths, on_path, np.asarray(ceil_div(used, CHUNK), np.int32))


def _read_in_tiles(
    q: jax.Array, pool: LayerPool, positions: jax.Array, reads: Reads, window: int
) -> Softmax:
    """Returns the running sums [tokens, heads, ...] over the prompts' keys."""
    tiles, rows, _ = reads.on_path.shape
    kv_heads = pool.keys.shape[1]
    queries = fold_heads(q.reshape(tiles, rows, *q.shape[1:]), kv_heads)

    def read_chunk(index: jax.Array, softmax: Softmax) -> Softmax:
        slots, depths, on_path = (
            jax.lax.dynamic_slice_in_dim(x, index * CHUNK, CHUNK, axis=-1) for x in reads[:3]
        )
        visible = on_path & in_sight(positions.reshape(tiles, rows, 1) - depths[:, None], window)
        visible = jnp.repeat(visible, q.shape[1] // kv_heads, axis=1)[:, None]
        return softmax.add(queries, *_gather(pool, slots), visible)

    sums = jax.lax.fori_loop(0, reads.chunks, read_chunk, Softmax.empty(queries))
    return Softmax(*(jax.lax.collapse(unfold_heads(x, rows), 0, 2) for x in sums))


def _read_replies(
    q: jax.Array, pool: LayerPool, tokens: Tokens, so_far: Softmax, window: int
) -> Softmax:
    """Adds each row's reply to the running sums `so_far`."""
    queries, *start = (fold_heads(x[:, None], pool.keys.shape[1]) for x in (q, *so_far))
    _, replies = tokens.reads
    last = tokens.positions - replies.starts

    def read_chunk(index: jax.Array, softmax: Softmax) -> Softmax:
        first = index * REPLY_CHUNK
        slots = jax.lax.dynamic_slice_in_dim(replies.slots, first, REPLY_CHUNK, axis=-1)
        visible = in_sight(last[:, None, None, None] - first - jnp.arange(REPLY_CHUNK), window)
        return softmax.add(queries, *_gather(pool, slots), visible)

    sums = jax.lax.fori_loop(0, last.max() // REPLY_CHUNK + 1, read_chunk, Softmax(*start))
    return Softmax(*(unfold_heads(x, 1)[:, 0] for x in sums))


def _gather(pool: LayerPool, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the keys and values of `slots` [batch, n], each as [batch, kv_heads, n, size]."""
    k, v = (jnp.swapaxes(x.at[slots].get(mode="promise_in_bounds"), 1, 2) for x in pool)
    # The scores need the keys transposed, which is free here and a second copy in the product.
    return jax.lax.optimization_barrier(k.mT).mT, v
