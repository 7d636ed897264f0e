"""How long the sampler sat idle, and what it waited for."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class Idleness:
    """Shared by the rollouts in flight, which enter it from the event loop's thread."""

    def __init__(self) -> None:
        self._inside, self._lock = Counter[str](), threading.Lock()
        self._seconds = dict.fromkeys(("tools", "teams", "update"), 0.0)
        self._since, self._cpu = time.perf_counter(), 0.0

    @contextmanager
    def during(self, state: str) -> Iterator[None]:
        """`state` is `rollout` or `sampling`."""
        self._change(state, 1)
        try:
            yield
        finally:
            self._change(state, -1)

    def take(self) -> dict[str, float]:
        """The seconds since it was last asked."""
        with self._lock:
            self._count(0.0)
            seconds, self._seconds = self._seconds, dict.fromkeys(self._seconds, 0.0)
        return seconds

    def _change(self, state: str, by: int) -> None:
        with self._lock:
            before, self._cpu = self._cpu, time.thread_time()
            self._count(self._cpu - before)
            self._inside[state] += by

    def _count(self, working: float) -> None:
        """While the loop's thread is `working`, the wait is for the teams' own code."""
        before, self._since = self._since, time.perf_counter()
        passed = self._since - before
        if not self._inside["rollout"]:
            self._seconds["update"] += passed
        elif not self._inside["sampling"]:
            self._seconds["teams"] += min(working, passed)
            self._seconds["tools"] += max(passed - working, 0.0)
