"""Starts the jitted programs, and times them while a benchmark is recording."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax

_recordings: list[dict[str, float]] = []


@contextmanager
def recording() -> Iterator[dict[str, float]]:
    """Yields seconds by phase. The host then waits for every program, which it otherwise avoids."""
    _recordings.append(defaultdict(float))
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


@cache
def _one_at_a_time() -> bool:
    """CPU hosts may start two pending programs in different orders, and their collectives hang."""
    return jax.default_backend() == "cpu" and jax.process_count() > 1


def dispatch(phase: str, program: Callable[..., Any], *args: Any) -> Any:
    if not _recordings:
        result = program(*args)
        return jax.block_until_ready(result) if _one_at_a_time() else result
    start = time.perf_counter()
    result = jax.block_until_ready(program(*args))
    _recordings[-1][phase] += time.perf_counter() - start
    return result
