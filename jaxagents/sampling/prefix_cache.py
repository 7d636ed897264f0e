"""Tracks which tokens of which prefix each page of the KV pool holds."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxagents.models.buckets import ceil_div

SCRATCH = 0
"""The page that padding writes to and reads. No request holds it."""

_Edge = tuple[int | str, tuple[int, ...]]
"""A page's parent and tokens. The parent of a first page is the name of its weights."""


class HeldPages(NamedTuple):
    """Lists the pages that one request holds.

    A prefix may end inside a page. Equal prefixes share that page too, and a request goes on in a
    copy of it, which is its first own page.
    """

    weights: str
    """The name of the weights that computed them."""
    prefix: np.ndarray
    """The pages of the prefix, of which the last may be only partly filled."""
    pages: np.ndarray
    """The prefix's whole pages, and then the request's own."""
    shared: int
    """How many whole pages the prefix has."""
    cached: int
    """The tokens of the prefix that are in the pool. The caller fills in the rest."""


def pages_needed(tokens: int, page: int) -> int:
    """Returns the most pages that one request of so many tokens holds, with that copy."""
    return ceil_div(tokens, page) + (1 if page > 1 else 0)


class PrefixCache:
    """Deals out pages, and keeps a trie of them so that equal prefixes share theirs.

    Pages that no request holds stay cached until their room is needed, and then the least recently
    used go first. The pool has `size` pages of `page` tokens. `on_evict` hears of each that goes.
    """

    def __init__(self, size: int, page: int, on_evict: Callable[[int], None] | None = None) -> None:
        self._page = page
        self._on_evict = on_evict
        self._free = list(range(size - 1, SCRATCH, -1))
        self._page_of: dict[_Edge, int] = {}
        self._edge_of: dict[int, _Edge] = {}
        self._holders = np.zeros(size, np.int32)
        self._holders[SCRATCH] = 1
        self._depth = np.zeros(size, np.int64)
        self._last_used = np.zeros(size, np.int64)
        self._clock = 0

    def acquire(self, weights: str, prefix: tuple[int, ...], extra: int) -> HeldPages | None:
        """Holds pages for `prefix` and `extra` tokens after it. Returns None if they do not fit."""
        chunks = [prefix[start : start + self._page] for start in range(0, len(prefix), self._page)]
        path: list[int] = []
        parent: int | str = weights
        for chunk in chunks:
            page = self._page_of.get((parent, chunk))
            if page is None:
                break
            path.append(page)
            parent = page
        hits = len(path)
        shared = len(prefix) // self._page
        needed = len(chunks) - hits + ceil_div(len(prefix) + extra, self._page) - shared
        self._holders[path] += 1
        if needed > len(self._free) and not self._evict(needed - len(self._free)):
            self._holders[path] -= 1
            return None
        fresh = [self._free.pop() for _ in range(needed)]
        self._holders[fresh] += 1
        path += fresh
        for depth in range(hits, len(chunks)):
            self._link((parent, chunks[depth]), path[depth], depth)
            parent = path[depth]
        of_prefix = np.array(path[: len(chunks)], np.int32)
        pages = np.array(path[:shared] + path[len(chunks) :], np.int32)
        return HeldPages(weights, of_prefix, pages, shared, min(hits * self._page, len(prefix)))

    def release(self, tokens: Sequence[int], held: HeldPages) -> None:
        """Gives back pages, of which the first hold `tokens`. The whole ones stay cached."""
        path = held.prefix.tolist()
        unshared = held.pages[held.shared :].tolist()
        self._holders[path + unshared] -= 1
        parent: int | str = path[held.shared - 1] if held.shared else held.weights
        whole = len(tokens) // self._page
        for depth, page in zip(range(held.shared, whole), unshared, strict=False):
            edge = (parent, tuple(tokens[depth * self._page : (depth + 1) * self._page]))
            if edge in self._page_of:
                self._free.append(page)  # A sibling drew the same tokens.
            else:
                self._link(edge, page, depth)
            parent = self._page_of[edge]
            path.append(parent)
        self._clock += 1
        self._last_used[path] = self._clock
        self._free += unshared[whole - held.shared :]

    def _link(self, edge: _Edge, page: int, depth: int) -> None:
        self._page_of[edge] = page
        self._edge_of[page] = edge
        self._depth[page] = depth

    def _evict(self, count: int) -> bool:
        """Frees at least `count` pages that no request holds, or none if there are too few."""
        idle = np.fromiter(self._edge_of, np.int64)
        idle = idle[self._holders[idle] == 0]
        if len(idle) < count:
            return False
        # A child is never newer than its parent, so this order takes leaves first.
        order = np.lexsort((-self._depth[idle], self._last_used[idle]))
        # Freeing an eighth of the pool at once spares the next requests this sort.
        for page in idle[order[: max(count, len(self._holders) // 8)]].tolist():
            del self._page_of[self._edge_of.pop(page)]
            self._free.append(page)
            if self._on_evict:
                self._on_evict(page)
        return True
