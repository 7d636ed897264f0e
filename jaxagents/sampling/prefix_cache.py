"""Which tokens of which prefix each page of the KV pool holds."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

SCRATCH = 0
"""The page that padding writes to and reads. No request holds it."""

_Edge = tuple[int | str, tuple[int, ...]]
"""A page's parent and tokens. The parent of a first page is the name of its weights."""


class Held(NamedTuple):
    """A request's pages.

    A prefix may end inside a page. Equal prefixes share that page too, and a request goes on in a
    copy of it, which is its first own page.
    """

    prefix: np.ndarray
    pages: np.ndarray
    """The prefix's whole pages, and then the request's own."""
    shared: int
    """How many whole pages the prefix has."""
    cached: int
    """The tokens of the prefix that are in the pool. The caller fills in the rest."""


def pages_needed(tokens: int, page: int) -> int:
    """The most that one request of so many tokens holds."""
    return -(-tokens // page) + (page > 1)


class PrefixCache:
    """A trie of pages. Those that no request holds stay cached until they are needed."""

    def __init__(self, size: int, page: int, on_evict: Callable[[int], None] | None = None) -> None:
        self._page, self._on_evict = page, on_evict
        self._free = list(range(size - 1, SCRATCH, -1))
        self._page_of: dict[_Edge, int] = {}
        self._edge_of: dict[int, _Edge] = {}
        self._holders = np.zeros(size, np.int32)
        self._holders[SCRATCH] = 1
        self._depth = np.zeros(size, np.int64)
        self._last_used = np.zeros(size, np.int64)
        self._clock = 0

    def acquire(self, weights: str, prefix: tuple[int, ...], extra: int) -> Held | None:
        """Holds pages for `prefix` and for `extra` tokens after it, or None if there is no room."""
        chunks = [prefix[start : start + self._page] for start in range(0, len(prefix), self._page)]
        path: list[int] = []
        parent: int | str = weights
        for chunk in chunks:
            page = self._page_of.get((parent, chunk))
            if page is None:
                break
            path.append(page)
            parent = page
        found, shared = len(path), len(prefix) // self._page
        needed = len(chunks) - found + -(-(len(prefix) + extra) // self._page) - shared
        self._holders[path] += 1
        if needed > len(self._free) and not self._evict(needed - len(self._free)):
            self._holders[path] -= 1
            return None
        fresh = [self._free.pop() for _ in range(needed)]
        self._holders[fresh] += 1
        path += fresh
        for depth in range(found, len(chunks)):
            self._link((parent, chunks[depth]), path[depth], depth)
            parent = path[depth]
        return Held(
            np.array(path[: len(chunks)], np.int32),
            np.array(path[:shared] + path[len(chunks) :], np.int32),
            shared,
            min(found * self._page, len(prefix)),
        )

    def release(self, weights: str, tokens: Sequence[int], held: Held) -> None:
        """Gives back pages, of which the first hold `tokens`. The whole ones stay cached."""
        own, path = held.pages[held.shared :].tolist(), held.prefix.tolist()
        self._holders[path + own] -= 1
        parent: int | str = path[held.shared - 1] if held.shared else weights
        whole = len(tokens) // self._page
        for depth, page in zip(range(held.shared, whole), own, strict=False):
            edge = (parent, tuple(tokens[depth * self._page : (depth + 1) * self._page]))
            if edge in self._page_of:
                self._free.append(page)  # A sibling drew the same tokens.
            else:
                self._link(edge, page, depth)
            parent = self._page_of[edge]
            path.append(parent)
        self._clock += 1
        self._last_used[path] = self._clock
        self._free += own[whole - held.shared :]

    def _link(self, edge: _Edge, page: int, depth: int) -> None:
        self._page_of[edge] = page
        self._edge_of[page] = edge
        self._depth[page] = depth

    def _evict(self, count: int) -> bool:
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
