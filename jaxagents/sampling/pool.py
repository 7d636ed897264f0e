"""The KV pool, and attention over it.

Query rows go in tiles. A tile reads the union of its rows' slots, so a prefix that the rows share
is read once. Prefill and decode differ only in what a row is: a prompt's token, or a live call.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents.model.tree_attention import Softmax, fold_heads, unfold_heads

CHUNK = 128
"""Slots that a tile reads at a time."""


class LayerPool(NamedTuple):
    keys: jax.Array  # [slots, kv_heads, head_size]
    values: jax.Array


class Reads(NamedTuple):
    """What each tile reads. A row sees the slots on its path that are no deeper than itself."""

    slots: np.ndarray  # [tiles, capacity]
    depths: np.ndarray  # [tiles, capacity]
    on_path: np.ndarray  # [tiles, rows, capacity]
    chunks: np.ndarray  # []: how many chunks of the capacity are in use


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


def attend_pool(q: jax.Array, pool: LayerPool, reads: Reads, positions: jax.Array) -> jax.Array:
    """Attention of `q` [rows, heads, size] at `positions` [rows] to what `reads` lists."""
    tiles, rows, _ = reads.on_path.shape
    kv_heads = pool.keys.shape[1]
    queries = fold_heads(q.reshape(tiles, rows, *q.shape[1:]), kv_heads)

    def read_chunk(index: jax.Array, softmax: Softmax) -> Softmax:
        slots, depths, on_path = (
            jax.lax.dynamic_slice_in_dim(x, index * CHUNK, CHUNK, axis=-1) for x in reads[:3]
        )
        visible = on_path & (depths[:, None] <= positions.reshape(tiles, rows, 1))
        visible = jnp.repeat(visible, q.shape[1] // kv_heads, axis=1)[:, None]
        k, v = (jnp.swapaxes(x.at[slots].get(mode="promise_in_bounds"), 1, 2) for x in pool)
        return softmax.add(queries, k, v, visible)

    done = jax.lax.fori_loop(0, reads.chunks, read_chunk, Softmax.empty(queries))
    return unfold_heads(done.weighted / done.total, rows).reshape(q.shape).astype(q.dtype)
