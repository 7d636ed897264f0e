"""Times the jitted programs for a benchmark. When nothing is recording, it only calls them."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax

_recordings: list[dict[str, float]] = []


@contextmanager
def recording() -> Iterator[dict[str, float]]:
    """Yields a dict that gets the seconds which `dispatch` spends in each phase inside the block.

    The host then waits for every program, which it otherwise avoids.
    """
    _recordings.append(defaultdict(float))
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def dispatch(phase: str, program: Callable[..., Any], *args: Any) -> Any:
    """Returns `program(*args)`. During a `recording`, it adds the time taken to `phase`."""
    if not _recordings:
        return program(*args)
    start = time.perf_counter()
    result = jax.block_until_ready(program(*args))
    _recordings[-1][phase] += time.perf_counter() - start
    return result
