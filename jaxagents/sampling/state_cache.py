"""Tracks which recurrent state each slot of the state pool holds.

A live call has a slot of its own. The others hold snapshots, each of the state after one page of
the prefix cache. A state is as large as thousands of tokens' keys, so only a few pages get one.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from jaxagents.models.buckets import ceil_div
from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.pool import Span

EMPTY = 1
"""The slot of the state before any token. Slot 0 is the scratch."""
_FIRST = 2


def state_slots(pool_tokens: float, max_length: int, rows: int) -> float:
    """Returns the number of slots. It grows with the pool, until each row has two."""
    return _FIRST + 2 + min(12 * pool_tokens / max_length, 2 * rows)


class Stretch(NamedTuple):
    """Names a span to prefill, the slot of the state before it, and that for the state after."""

    span: Span
    source: int
    target: int


class StateCache:
    """Deals out the slots of recurrent states to live calls and to snapshots."""

    def __init__(self, slots: int, pages: int, page: int) -> None:
        self.most_live = (slots - _FIRST) * 2 // 3
        """How many calls may be live at once, which leaves a third of the slots for snapshots."""
        self._page = page
        self._free = list(range(slots - 1, _FIRST - 1, -1))
        self._slot_of = np.zeros(pages, np.int32)
        self._by_age: dict[int, None] = {}
        """The pages that have a snapshot, least recently used first."""

    def forget(self, page: int) -> None:
        """Frees the snapshot of a page, if it has one."""
        if page in self._by_age:
            self._free.append(int(self._slot_of[page]))
            self._slot_of[page] = 0
            del self._by_age[page]

    def release(self, call: LiveCall) -> None:
        """Frees the slot of a call that has ended."""
        self._free.append(call.state_slot)

    def admit(self, calls: Sequence[LiveCall]) -> tuple[list[Stretch], list[tuple[int, int]]]:
        """Gives each call a slot. Returns what to prefill, in order, and the copies that follow."""
        for call in calls:
            self._resume_at(call)  # What is about to be used goes last.
        for call in calls:
            call.state_slot = self._take(())
        planned = self._plan_snapshots(calls)
        stretches = []
        copies = []
        for call in calls:
            path = call.held.prefix
            depth, source = self._resume_at(call)
            # A stretch ends at each page that is to get a snapshot, and at the prefix's end.
            ends = range(depth + 1, len(path) + 1)
            for stop in [n for n in ends if path[n - 1] in planned or n == len(path)]:
                page = int(path[stop - 1])
                target = planned.pop(page, call.state_slot)
                if target != call.state_slot:
                    self._slot_of[page] = target
                    self._by_age[page] = None
                span = Span(call, depth * self._page, min(stop * self._page, call.position))
                stretches.append(Stretch(span, source, target))
                depth, source = stop, target
            if source != call.state_slot:
                copies.append((source, call.state_slot))
        self._free += planned.values()
        return stretches, copies

    def _plan_snapshots(self, calls: Sequence[LiveCall]) -> dict[int, int]:
        """Returns a slot for each page that is to get a snapshot, for as long as slots last.

        They go first to where prompts fork, then to where they end, and last to each one's last
        whole page, from which a later turn will go on.
        """
        resumed = [(call.held, self._resume_at(call)[0]) for call in calls]
        in_use = {int(held.prefix[depth - 1]) for held, depth in resumed if depth}
        forks = [ceil_div(call.held.cached, self._page) for call in calls]
        ends = [len(call.held.prefix) for call in calls]
        whole_pages = [call.held.shared for call in calls]
        planned: dict[int, int] = {}
        for marks in (forks, ends, whole_pages):
            for (held, depth), mark in zip(resumed, marks, strict=True):
                is_new = mark > depth and (page := int(held.prefix[mark - 1])) not in planned
                if is_new and (slot := self._take(in_use)):
                    planned[page] = slot
        return planned

    def _resume_at(self, call: LiveCall) -> tuple[int, int]:
        """Returns how many pages a call's deepest snapshot covers, and its slot. That is a use."""
        if not len(kept := np.flatnonzero(self._slot_of[call.held.prefix])):
            return 0, EMPTY
        page = int(call.held.prefix[kept[-1]])
        self._by_age[page] = self._by_age.pop(page)
        return int(kept[-1]) + 1, int(self._slot_of[page])

    def _take(self, in_use: Collection[int]) -> int:
        """Returns a free slot, or that of the oldest snapshot unless it is in use, or else 0."""
        if not self._free and (oldest := next(iter(self._by_age), 0)) not in in_use:
            self.forget(oldest)
        return self._free.pop() if self._free else 0
