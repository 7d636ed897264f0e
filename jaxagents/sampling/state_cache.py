"""Which recurrent state each slot of the state pool holds.

A live call has a slot of its own. The others hold snapshots, each of the state after one page of
the prefix cache. A state is as large as thousands of tokens' keys, so only a few pages get one.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.pool import Span

EMPTY = 1
"""The slot of the state before any token. Slot 0 is the scratch."""
_FIRST = 2


def state_slots(pool_tokens: float, max_length: int, rows: int) -> float:
    """They grow with the pool, until each row has its own and a snapshot."""
    return _FIRST + 2 + min(12 * pool_tokens / max_length, 2 * rows)


class Stretch(NamedTuple):
    """A span to prefill, from the state in one slot to a state for another."""

    span: Span
    source: int
    target: int


class StateCache:
    def __init__(self, slots: int, pages: int, page: int) -> None:
        self.most_live = (slots - _FIRST) * 2 // 3
        self._page = page
        self._free = list(range(slots - 1, _FIRST - 1, -1))
        self._slot_of = np.zeros(pages, np.int32)
        self._by_age: dict[int, None] = {}

    def forget(self, page: int) -> None:
        if page in self._by_age:
            self._free.append(int(self._slot_of[page]))
            self._slot_of[page] = 0
            del self._by_age[page]

    def release(self, call: LiveCall) -> None:
        self._free.append(call.slot)

    def admit(self, calls: Sequence[LiveCall]) -> tuple[list[Stretch], list[tuple[int, int]]]:
        """Gives each call a slot. Returns what to prefill, in order, and the copies that follow."""
        for call in calls:
            self._resume_at(call)  # What is about to be used goes last.
        for call in calls:
            call.slot = self._take(())
        planned = self._plan_snapshots(calls)
        stretches, copies = [], []
        for call in calls:
            path, (depth, source) = call.held.prefix, self._resume_at(call)
            stops = [n + 1 for n in range(depth, len(path)) if path[n] in planned]
            for stop in dict.fromkeys([*stops, len(path)] if depth < len(path) else ()):
                page = int(path[stop - 1])
                target = planned.pop(page, call.slot)
                if target != call.slot:
                    self._slot_of[page], self._by_age[page] = target, None
                span = Span(call, depth * self._page, min(stop * self._page, call.position))
                stretches.append(Stretch(span, source, target))
                depth, source = stop, target
            if source != call.slot:
                copies.append((source, call.slot))
        self._free += planned.values()
        return stretches, copies

    def _plan_snapshots(self, calls: Sequence[LiveCall]) -> dict[int, int]:
        """First where prompts fork, then where they end, and where a later turn will go on."""
        depths = [self._resume_at(call)[0] for call in calls]
        pairs = list(zip((call.held for call in calls), depths, strict=True))
        in_use = {int(held.prefix[depth - 1]) for held, depth in pairs if depth}
        marks = [
            (-(-held.cached // self._page), len(held.prefix), held.shared) for held, _ in pairs
        ]
        planned: dict[int, int] = {}
        for some in zip(*marks, strict=True):
            for (held, depth), mark in zip(pairs, some, strict=True):
                is_new = mark > depth and (page := int(held.prefix[mark - 1])) not in planned
                if is_new and (slot := self._take(in_use)):
                    planned[page] = slot
        return planned

    def _resume_at(self, call: LiveCall) -> tuple[int, int]:
        """How many of its pages the deepest snapshot covers, and its slot."""
        if not len(kept := np.flatnonzero(self._slot_of[call.held.prefix])):
            return 0, EMPTY
        page = int(call.held.prefix[kept[-1]])
        self._by_age[page] = self._by_age.pop(page)
        return int(kept[-1]) + 1, int(self._slot_of[page])

    def _take(self, in_use: Collection[int]) -> int:
        """A free slot, or that of the oldest snapshot that is not in use, or 0."""
        if not self._free and (oldest := next(iter(self._by_age), 0)) not in in_use:
            self.forget(oldest)
        return self._free.pop() if self._free else 0
