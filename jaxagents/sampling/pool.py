"""The KV pool, and attention over it.

A query row is a prompt's token, or a live call. Rows go in tiles, and a tile reads the union of its
rows' prompts, so a prefix that they share is read once. A reply is seen by one row, which reads it
alone: in a tile, every other row would score it too.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents.model.tree_attention import Softmax, fold_heads, unfold_heads

CHUNK = 128
"""Slots that a tile reads at a time."""
REPLY_CHUNK = 32
"""Slots of its reply that a row reads at a time."""


class LayerPool(NamedTuple):
    keys: jax.Array  # [slots, kv_heads, head_size]
    values: jax.Array


class Reads(NamedTuple):
    """What each tile reads. A row sees the slots on its path that are no deeper than itself."""

    slots: np.ndarray  # [tiles, capacity]
    depths: np.ndarray  # [tiles, capacity]
    on_path: np.ndarray  # [tiles, rows, capacity]
    chunks: np.ndarray  # []: how many chunks of the capacity are in use


class Replies(NamedTuple):
    """What each live call reads alone: the tokens that decoding feeds to the model."""

    slots: np.ndarray  # [rows, capacity]
    starts: np.ndarray  # [rows]: the position of the first


Tile = Sequence[tuple[np.ndarray, int]]
"""Runs of rows: the slots of a path from the root, and how many rows lie on it."""


def plan_reads(tiles: Sequence[Tile], count: int, rows: int, capacity: int) -> Reads:
    """The reads of `count` tiles of `rows` rows. Those not in `tiles` are padding."""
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
    return Reads(slots, depths, on_path, np.asarray(-(-used // CHUNK), np.int32))


def attend_pool(
    q: jax.Array, pool: LayerPool, positions: jax.Array, reads: Reads, replies: Replies | None
) -> jax.Array:
    """Attention of `q` [rows, heads, size] at `positions` [rows] to the slots that are listed."""
    softmax = _read_in_tiles(q, pool, positions, reads)
    if replies is not None:
        softmax = _read_replies(q, pool, positions, replies, softmax)
    return (softmax.weighted / softmax.total).astype(q.dtype)


def _read_in_tiles(q: jax.Array, pool: LayerPool, positions: jax.Array, reads: Reads) -> Softmax:
    tiles, rows, _ = reads.on_path.shape
    kv_heads = pool.keys.shape[1]
    queries = fold_heads(q.reshape(tiles, rows, *q.shape[1:]), kv_heads)

    def read_chunk(index: jax.Array, softmax: Softmax) -> Softmax:
        slots, depths, on_path = (
            jax.lax.dynamic_slice_in_dim(x, index * CHUNK, CHUNK, axis=-1) for x in reads[:3]
        )
        visible = on_path & (depths[:, None] <= positions.reshape(tiles, rows, 1))
        visible = jnp.repeat(visible, q.shape[1] // kv_heads, axis=1)[:, None]
        return softmax.add(queries, *_gather(pool, slots), visible)

    done = jax.lax.fori_loop(0, reads.chunks, read_chunk, Softmax.empty(queries))
    return Softmax(*(jax.lax.collapse(unfold_heads(x, rows), 0, 2) for x in done))


def _read_replies(
    q: jax.Array, pool: LayerPool, positions: jax.Array, replies: Replies, so_far: Softmax
) -> Softmax:
    queries, *start = (fold_heads(x[:, None], pool.keys.shape[1]) for x in (q, *so_far))
    last = positions - replies.starts

    def read_chunk(index: jax.Array, softmax: Softmax) -> Softmax:
        first = index * REPLY_CHUNK
        slots = jax.lax.dynamic_slice_in_dim(replies.slots, first, REPLY_CHUNK, axis=-1)
        visible = first + jnp.arange(REPLY_CHUNK) <= last[:, None, None, None]
        return softmax.add(queries, *_gather(pool, slots), visible)

    done = jax.lax.fori_loop(0, last.max() // REPLY_CHUNK + 1, read_chunk, Softmax(*start))
    return Softmax(*(unfold_heads(x, 1)[:, 0] for x in done))


def _gather(pool: LayerPool, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The keys and values of `slots` [batch, n], each as [batch, kv_heads, n, size]."""
    k, v = (jnp.swapaxes(x.at[slots].get(mode="promise_in_bounds"), 1, 2) for x in pool)
    if jax.default_backend() == "cpu":
        # The scores need the keys transposed, which is free here and a second copy in the product.
        k = jax.lax.optimization_barrier(k.mT).mT
    return k, v
