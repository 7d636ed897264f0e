"""Measures where one step's time goes."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import jax.monitoring

from jaxagents.distributed import hosts
from jaxagents.learning.learner import Learner
from jaxagents.rollout.scheduler import Idleness

_compile_spans: list[tuple[float, float]] = []
"""Holds the start and the end of each time that JAX traced, lowered or compiled in this step."""


def _note_compile_span(event: str, duration_secs: float, **details: Any) -> None:
    if event.startswith("/jax/core/compile/"):
        end = time.perf_counter()
        _compile_spans.append((end - duration_secs, end))


jax.monitoring.register_event_duration_secs_listener(_note_compile_span)


def _compile_seconds(since: float) -> float:
    """Returns how long anything was compiling. Spans that nest or overlap count once."""
    seconds, counted_until = 0.0, since
    for start, end in sorted(_compile_spans):
        seconds += max(end - max(start, counted_until), 0.0)
        counted_until = max(counted_until, end)
    return seconds


class StepClock:
    """Times one step's phases, and counts what its sampler and its learner waited for."""

    def __init__(self, idleness: Idleness, learners: Sequence[Learner]) -> None:
        self._idleness, self._learners = idleness, set(learners)
        self._seconds: dict[str, float] = {}
        self._waits: dict[str, float] = {}
        self._traffic, self._packing = dict(hosts.traffic), self._packed()
        self._start = time.perf_counter()
        _compile_spans.clear()
        idleness.take()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Times the block inside it, which is logged as `time/NAME`."""
        start, waited = time.perf_counter(), hosts.traffic["seconds"]
        yield
        self._seconds[name] = time.perf_counter() - start
        self._waits[name] = hosts.traffic["seconds"] - waited

    def metrics(self, samplers: Sequence[int]) -> dict[str, float]:
        """Returns the times. The learner's are this host's, and the sampler's a mean over hosts."""
        received, waited = (hosts.traffic[n] - self._traffic[n] for n in ("bytes", "seconds"))
        packed = self._packed() - self._packing
        measured = [self._idleness.take(), received, packed, _compile_seconds(self._start)]
        idle, all_received, packing, compiling = zip(*hosts.all_gather(measured), strict=True)
        # A host that only learns waits for its episodes by waiting for other hosts.
        for_hosts = self._waits["rollout"] if hosts.index() in samplers else 0.0
        seconds = self._seconds | {
            "packing": max(packing),
            "compile": max(compiling),
            "learner_idle/rollout": self._seconds["rollout"] - for_hosts,
            "learner_idle/hosts": waited - self._waits["rollout"] + for_hosts,
            **{f"sampler_idle/{on}": fmean(idle[host][on] for host in samplers) for on in idle[0]},
        }
        traffic = {} if hosts.is_alone() else {"received_bytes": max(all_received)}
        return {f"time/{name}": value for name, value in seconds.items()} | traffic

    def _packed(self) -> float:
        return sum(learner.packing_seconds for learner in self._learners)
