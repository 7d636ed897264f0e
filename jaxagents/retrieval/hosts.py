"""Defines how the processes of one job talk to each other while they build an index."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

T = TypeVar("T")


class Hosts(Protocol):
    """Hosts are the processes that build one index. Each makes the same calls in the same order.

    The module `distributed.hosts` implements this for a JAX job, and `ALONE` for a single process.
    """

    def index(self) -> int:
        """Returns this host's number, from 0."""

    def all_gather(self, value: Any) -> list[Any]:
        """Returns every host's JSON value, once all have given one."""

    def broadcast(self, array: np.ndarray, source: int) -> np.ndarray:
        """Returns the float32 array of host `source`. The others give one of its shape."""

    def with_heartbeat(self, work: Callable[[], T]) -> T:
        """Does this host's `work` and waits for all others', however long they take."""


class _Alone:
    """Implements `Hosts` for a process that has no others to wait for."""

    def index(self) -> int:
        return 0

    def all_gather(self, value: Any) -> list[Any]:
        return [value]

    def broadcast(self, array: np.ndarray, source: int) -> np.ndarray:
        return array

    def with_heartbeat(self, work: Callable[[], T]) -> T:
        return work()


ALONE: Hosts = _Alone()
