"""Times a benchmark's steps, and counts the programs that they compile."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax.monitoring

from jaxagents.support import stopwatch
from jaxagents.support.garbage import rare_collections
from jaxagents.support.progress import say
from jaxagents.types.errors import UserError


@dataclass
class Timing:
    """Holds what `timed` measured."""

    phases: dict[str, float]
    """The seconds of each kind of program, such as `decode`, if they were asked for."""
    seconds: float = 0.0
    compilations: int = 0
    """How many programs JAX compiled, or fetched from its cache on disk."""


@contextmanager
def timed(label: str, by_phase: bool = False) -> Iterator[Timing]:
    """Times a block, and then says on stderr how long it took.

    With `by_phase`, the host waits for each program, where it would otherwise work beside it.
    """

    def listen(event: str, duration_secs: float, **details: Any) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            timing.compilations += 1

    recording: Any = stopwatch.recording() if by_phase else nullcontext({})
    with rare_collections(), recording as phases:
        timing = Timing(phases)
        jax.monitoring.register_event_duration_secs_listener(listen)
        start = time.perf_counter()
        try:
            yield timing
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
        timing.seconds = time.perf_counter() - start
    say(f"{label}: {timing.seconds:.1f} s")


def require_steps(steps: int, least: int) -> None:
    """Refuses a benchmark with fewer steps than it needs to get past compiling."""
    if steps < least:
        raise UserError(f"This benchmark needs at least {least} steps, as the first one compiles.")
