"""What building an index needs of the processes of one job."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

T = TypeVar("T")


class Hosts(Protocol):
    """Every host makes the same calls in the same order. A JAX job has `distributed.hosts`."""

    def index(self) -> int: ...

    def all_gather(self, value: Any) -> list[Any]:
        """Every host's JSON value."""

    def broadcast(self, array: np.ndarray, source: int) -> np.ndarray:
        """The float32 array of host `source`. The others give one of its shape."""

    def with_heartbeat(self, work: Callable[[], T]) -> T:
        """Does this host's `work` and waits for all others', however long they take."""


class _Alone:
    def index(self) -> int:
        return 0

    def all_gather(self, value: Any) -> list[Any]:
        return [value]

    def broadcast(self, array: np.ndarray, source: int) -> np.ndarray:
        return array

    def with_heartbeat(self, work: Callable[[], T]) -> T:
        return work()


ALONE: Hosts = _Alone()
