"""A KV pool that is cut into pages, as both of an accelerator's attentions keep it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, PartitionSpec

from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.pool import LayerPool, Span, Tokens
from jaxagents.sampling.prefix_cache import SCRATCH


@dataclass(frozen=True)
class PoolInPages(ABC):
    """A `PoolAttention` that writes pages of [kv_heads, page, size]. A subclass reads them."""

    mesh: AbstractMesh
    heads_axis: str | None
    """The mesh axis that splits the heads."""
    max_length: int
    """The longest prompt plus reply."""
    page: int = 64
    tile: int = 128

    @abstractmethod
    def plan_prefill(self, tiles: Sequence[Sequence[Span]], count: int) -> Any: ...

    @abstractmethod
    def plan_decoding(self, calls: Sequence[LiveCall], rows: int, steps: int) -> Any: ...

    @abstractmethod
    def _attend_on_device(
        self, q: jax.Array, k: jax.Array, v: jax.Array, pool: LayerPool, tokens: Tokens, window: int
    ) -> jax.Array:
        """Attends with one device's heads, over a pool that already holds `k` and `v`."""

    def page_shape(self, kv_heads: int, size: int) -> tuple[int, ...]:
        return kv_heads, self.page, size

    def cut(self, spans: Sequence[Span]) -> list[list[Span]]:
        """Cuts spans into tiles, each with the tokens of one prompt."""
        return [
            [Span(call, first, min(first + self.tile, stop))]
            for call, start, stop in spans
            for first in range(start, stop, self.tile)
        ]

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, pool: LayerPool, tokens: Tokens, window: int
    ) -> tuple[jax.Array, LayerPool]:
        heads = PartitionSpec(None, self.heads_axis)
        specs: dict[str, Any] = {"in_specs": (*[heads] * 4, PartitionSpec()), "out_specs": heads}
        on_each = jax.shard_map(
            partial(self._write_and_attend, window), mesh=self.mesh, check_vma=False, **specs
        )
        return on_each(q, k, v, pool, tokens)

    def _write_and_attend(
        self, window: int, q: jax.Array, k: jax.Array, v: jax.Array, pool: LayerPool, tokens: Tokens
    ) -> tuple[jax.Array, LayerPool]:
        pool = LayerPool(_write(pool.keys, tokens.slots, k), _write(pool.values, tokens.slots, v))
        return self._attend_on_device(q, k, v, pool, tokens, window), pool

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page)

    def _table(self, paths: Sequence[np.ndarray], rows: int, length: int = 0) -> np.ndarray:
        """Returns [rows, pages]: each path's pages for `length` tokens, by default for the most."""
        width = self._pages_for(length or self.max_length)
        table = np.full((rows, width), SCRATCH, np.int32)
        for row, path in zip(table, paths, strict=False):
            row[: len(path)] = path[:width]
        return table


def tokens_in(pool: jax.Array, table: jax.Array) -> jax.Array:
    """Copies out the pages of `table` [reads, pages], as [reads, tokens, heads, size]."""
    return jax.lax.collapse(pool[table].swapaxes(2, 3), 1, 3)


def _write(pool: jax.Array, slots: jax.Array, new: jax.Array) -> jax.Array:
    """Returns the pool with `new` [tokens, kv_heads, size] written at the tokens' `slots`."""
    # It scatters rows of a flat view, since XLA would transpose the pool for any other scatter.
    _, heads, page, size = pool.shape
    rows = (slots[:, None] // page * heads + jnp.arange(heads)) * page + slots[:, None] % page
    return pool.reshape(-1, size).at[rows.ravel()].set(new.reshape(-1, size)).reshape(pool.shape)
