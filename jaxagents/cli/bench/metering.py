"""A sampler for random weights, which seeds the replies' lengths and notes what decoding read."""

import random
from collections import Counter
from dataclasses import dataclass, field, replace

import jax
import numpy as np
from jax.sharding import Mesh

from jaxagents.models.decoder import param_shapes
from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.programs import SamplerSettings
from jaxagents.sampling.replica import Replica
from jaxagents.types.engine import Completion, Request


@dataclass
class Meter:
    """The log-normal lengths of a workload's replies, and the dispatches that decoded them."""

    median: int
    spread: float
    dispatches: list[list[tuple[LiveCall, int, int]]] = field(default_factory=list)
    """Each call of each dispatch, with its reply's length before and after."""

    def shortened(self, request: Request) -> Request:
        """Returns the request with a seeded limit, since random weights never end a reply."""
        if request.choices:
            return request
        length = self.median * random.Random(request.seed).lognormvariate(0, self.spread)
        return replace(request, max_tokens=min(int(length) + 1, request.max_tokens))

    def least_bytes(self, settings: SamplerSettings) -> int:
        """Returns what the decoding had to read: at each step, the weights and the live KV once."""
        arch, shapes = settings.arch, param_shapes(settings.arch)
        weights = sum(leaf.size for leaf in jax.tree.leaves(shapes))
        weights -= 0 if arch.tied else shapes["embed"].size
        steps = tokens = 0
        for dispatch in self.dispatches:
            # A choice's last tokens are forced, and take no step.
            rows = [(call, start, min(stop, _drawn(call))) for call, start, stop in dispatch]
            for step in range(max(stop - start for _, start, stop in rows)):
                live = [(call, start + step) for call, start, stop in rows if start + step < stop]
                pages = np.concatenate([call.held.prefix[: call.held.shared] for call, _ in live])
                tokens += settings.attention.page * len(np.unique(pages))
                tokens += sum(length for _, length in live)
                steps += 1
        per_token = 2 * arch.layers * arch.kv_heads * arch.head_size
        return (steps * weights + tokens * per_token) * settings.dtype.itemsize


def _drawn(call: LiveCall) -> int:
    ids, choices = call.completion.ids, call.request.choices
    if not choices:
        return len(ids)
    return max((n + 1 for n, some in enumerate(choices.along(ids)) if len(some) > 1), default=1)


class MeteredReplica(Replica):
    """A replica that takes its replies' lengths from a `Meter`, and reports to it."""

    def __init__(
        self, meter: Meter, settings: SamplerSettings, mesh: Mesh, counts: Counter[str]
    ) -> None:
        self._meter = meter
        super().__init__(settings, mesh, counts)

    def reset(self) -> None:
        super().reset()
        self._as_submitted: dict[Request, Request] = {}

    def _admit(self) -> None:
        for index, request in enumerate(list(self.waiting)):
            if request not in self._as_submitted:
                self.waiting[index] = self._meter.shortened(request)
                self._as_submitted[self.waiting[index]] = request
        super()._admit()

    def collect(self) -> list[tuple[Request, Completion]]:
        calls = self._in_flight[0] if self._in_flight else []
        before = [(call, len(call.completion.ids)) for call in calls]
        finished = super().collect()
        if before:
            self._meter.dispatches.append([(c, n, len(c.completion.ids)) for c, n in before])
        return [(self._as_submitted.pop(request), done) for request, done in finished]
