"""The KV pool, and what the sampler asks of an attention over it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxagents.sampling.live_call import LiveCall


class LayerPool(NamedTuple):
    """Each is [pages, kv_heads, ...], and the attention lays out the rest."""

    keys: jax.Array
    values: jax.Array


class Span(NamedTuple):
    """Positions of a call's prompt that are to be prefilled."""

    call: LiveCall
    start: int
    stop: int


class Tokens(NamedTuple):
    """The tokens of one pass through the layers."""

    positions: Any
    slots: Any
    """Where each one's key and value go: its page times the page's size, plus its place in it."""
    reads: Any
    """What `plan_prefill` or `plan_decoding` gave."""


class PoolAttention(Protocol):
    """It plans on the host what a dispatch reads, and reads it on the device. It must hash."""

    @property
    def page(self) -> int:
        """Tokens in a page."""
        ...

    @property
    def tile(self) -> int:
        """Tokens in a tile of a prefill."""
        ...

    def page_shape(self, kv_heads: int, size: int) -> tuple[int, ...]: ...

    def cut(self, spans: Sequence[Span]) -> list[list[Span]]:
        """Cuts spans into tiles, and keeps their order."""
        ...

    def plan_prefill(self, tiles: Sequence[Sequence[Span]], count: int) -> Any:
        """The reads of `count` tiles. Those past `tiles` are padding."""
        ...

    def plan_decoding(self, calls: Sequence[LiveCall], rows: int, steps: int) -> Any:
        """The reads of `rows` rows, for their next `steps`. Those past `calls` are padding."""
        ...

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, pool: LayerPool, tokens: Tokens, window: int
    ) -> tuple[jax.Array, LayerPool]:
        """Writes `k` and `v`, and then attends. Arrays are [tokens, heads, size].

        A token sees the last `window` of its path, or with 0 all of it.
        """
        ...


def in_sight(behind: jax.Array, window: int) -> jax.Array:
    """Says whether a token sees one that is so far `behind` it. A `window` of 0 is none."""
    return (behind >= 0) & (behind < window) if window else behind >= 0


def slots_in(pages: np.ndarray, start: int, stop: int, page: int) -> np.ndarray:
    """The slots of a path's positions from `start` to `stop`."""
    index, place = np.divmod(np.arange(start, stop), page)
    return pages[index] * page + place
