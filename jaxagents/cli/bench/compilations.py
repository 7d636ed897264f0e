"""Counts the programs that JAX compiles, or fetches from its cache on disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax.monitoring


@dataclass
class Compilations:
    count: int = 0


@contextmanager
def counting_compilations() -> Iterator[Compilations]:
    seen = Compilations()

    def listen(event: str, duration_secs: float, **details: Any) -> None:
        seen.count += event == "/jax/core/compile/backend_compile_duration"

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
