"""Defines the KV pool, and the interface of an attention that reads and writes it.

The pool is cut into pages. A slot is the place of one token: its page times the page's size, plus
its index in the page. A prefill is cut into tiles, which each have the same number of tokens.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, PartitionSpec

from jaxagents.models.buckets import ceil_div
from jaxagents.models.kernels import Partial
from jaxagents.models.sharding import per_device
from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.prefix_cache import SCRATCH


class LayerPool(NamedTuple):
    """Holds one layer's keys and values, each as [pages, *PoolAttention.page_shape]."""

    keys: jax.Array
    values: jax.Array


class Span(NamedTuple):
    """Names a range of positions in a call's prompt that are to be prefilled."""

    call: LiveCall
    start: int
    stop: int


class Tokens(NamedTuple):
    """Says where the tokens of one pass through the layers are, and what they attend to."""

    positions: Any  # [tokens]: each one's position in its call
    slots: Any  # [tokens]: where each one's key and value go
    reads: Any  # what `plan_prefill` or `plan_decoding` returned


class PoolAttention(ABC):
    """Plans on the host what a dispatch reads from the pool, and then attends on the device.

    It is a static argument of the programs, so a subclass is a frozen dataclass.
    """

    page: int
    """The tokens in a page."""
    tile: int
    """The tokens in a tile of a prefill."""

    @abstractmethod
    def page_shape(self, kv_heads: int, size: int) -> tuple[int, ...]:
        """Returns the shape of one page of keys or values, which begins with `kv_heads`."""

    @abstractmethod
    def cut(self, spans: Sequence[Span]) -> list[list[Span]]:
        """Cuts spans into tiles, and keeps their order."""

    @abstractmethod
    def plan_prefill(self, tiles: Sequence[Sequence[Span]], count: int) -> Any:
        """Returns the reads of `count` tiles. Those past `tiles` are padding."""

    @abstractmethod
    def plan_decoding(self, calls: Sequence[LiveCall], rows: int, steps: int) -> Any:
        """Returns the reads of `rows` rows over `steps` steps. Rows past `calls` are padding."""

    @abstractmethod
    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, pool: LayerPool, tokens: Tokens, window: int
    ) -> tuple[Partial, LayerPool]:
        """Writes `k` and `v` [tokens, kv_heads, size] to the pool, and then attends.

        A token sees the last `window` tokens of its call, or with 0 all of them. It returns the
        output, which is [tokens, heads, size] as `q` is, with its log-sum-exp, and the new pool.
        """


@dataclass(frozen=True)
class PoolInPages(PoolAttention):
    """Writes pages of [kv_heads, page, size], for the two attentions of an accelerator to read."""

    mesh: AbstractMesh
    heads_axis: str | None
    """The mesh axis that splits the heads."""
    max_length: int
    """The longest prompt plus reply."""
    page: int = 64
    tile: int = 128

    def page_shape(self, kv_heads: int, size: int) -> tuple[int, ...]:
        """Returns [kv_heads, page, size]."""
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
    ) -> tuple[Partial, LayerPool]:
        """Writes and attends on each device, with that device's heads."""

        def on_device(q: jax.Array, k: jax.Array, v: jax.Array, pool: Any, tokens: Any) -> tuple:
            pool = LayerPool(*map(partial(_write, tokens.slots), pool, (k, v)))
            return self.attend_on_device(q, k, v, pool, tokens, window), pool

        heads = PartitionSpec(None, self.heads_axis)
        specs = (heads, heads, heads, heads, PartitionSpec())
        return per_device(on_device, self.mesh, specs, heads)(q, k, v, pool, tokens)

    @abstractmethod
    def attend_on_device(
        self, q: jax.Array, k: jax.Array, v: jax.Array, pool: LayerPool, tokens: Tokens, window: int
    ) -> Partial:
        """Attends with one device's heads, over a pool that already holds `k` and `v`."""

    def page_table(self, paths: Sequence[np.ndarray], rows: int, length: int = 0) -> np.ndarray:
        """Returns [rows, pages]: each path's pages for `length` tokens, by default for the most."""
        width = ceil_div(length or self.max_length, self.page)
        table = np.full((rows, width), SCRATCH, np.int32)
        for row, path in zip(table, paths, strict=False):
            row[: len(path)] = path[:width]
        return table


def _write(slots: jax.Array, pool: jax.Array, new: jax.Array) -> jax.Array:
    """Returns the pool with `new` [tokens, kv_heads, size] written at the tokens' `slots`."""
    # It scatters rows of a flat view, since XLA would transpose the pool for any other scatter.
    _, heads, page, size = pool.shape
    rows = (slots[:, None] // page * heads + jnp.arange(heads)) * page + slots[:, None] % page
    return pool.reshape(-1, size).at[rows.ravel()].set(new.reshape(-1, size)).reshape(pool.shape)


def tokens_in(pool: jax.Array, table: jax.Array) -> jax.Array:
    """Copies out the pages of `table` [reads, pages], as [reads, tokens, kv_heads, size]."""
    return jax.lax.collapse(pool[table].swapaxes(2, 3), 1, 3)


def in_sight(behind: jax.Array, window: int) -> jax.Array:
    """Says whether a token sees one that is so far `behind` it. A `window` of 0 is none."""
    return (behind >= 0) & (behind < window) if window else behind >= 0


def slots_in(pages: np.ndarray, start: int, stop: int, page: int) -> np.ndarray:
    """Returns the slots of the positions from `start` to `stop`, in a call that has `pages`."""
    index, place = np.divmod(np.arange(start, stop), page)
    return pages[index] * page + place
