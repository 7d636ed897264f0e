"""Runs one copy of a model: its queue, its live calls and its KV pool, on its own devices."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxagents.models.buckets import fitting
from jaxagents.models.decoder import Params
from jaxagents.sampling import programs
from jaxagents.sampling.batches import decode_batch, prefill_batch
from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.pool import LayerPool, Span
from jaxagents.sampling.prefix_cache import SCRATCH, PrefixCache
from jaxagents.sampling.recurrent import LayerStates
from jaxagents.sampling.routes import RouteLog, as_routes
from jaxagents.sampling.state_cache import StateCache, Stretch
from jaxagents.support.stopwatch import dispatch
from jaxagents.types.engine import Completion, Request
from jaxagents.types.errors import UserError

_COPIED_TOGETHER = 32


class Weights(NamedTuple):
    """Holds what one dispatch runs on: a model, and any adapters that its rows choose among."""

    base: str
    """The name of the whole model's weights. Calls with the same base decode as one batch."""
    params: Params
    adapters: tuple[str, ...] = ()


class Replica:
    """Samples by continuous batching on one tensor group of devices.

    A request is `waiting` until the pool has room for its prompt and its longest reply. It is then
    admitted and prefilled, and is `live` until its reply ends. `launch` starts the next dispatch,
    and `collect` waits for it.
    """

    def __init__(self, settings: programs.SamplerSettings, mesh: Mesh, counts: Counter) -> None:
        self.settings = settings
        self.mesh = mesh
        self.weights: dict[str, Weights] = {}
        self._counts = counts
        self._pool: programs.Pool = []
        self.reset()

    def reset(self) -> None:
        """Forgets all requests and cached prefixes. The weights and the pool's memory stay."""
        self.waiting: deque[Request] = deque()
        self.live: list[LiveCall] = []
        self.in_flight: tuple[list[LiveCall], Any] | None = None
        """The calls of the dispatch that has not been collected, and its results."""
        settings = self.settings
        pages = (settings.pages, settings.attention.page)
        self._states = StateCache(settings.state_slots, *pages) if settings.arch.delta else None
        self._routes = RouteLog(*pages) if settings.arch.experts else None
        self.cache = PrefixCache(*pages, self._states.forget if self._states else None)
        if self._pool and self._pool[0][0].is_deleted():  # A dispatch was interrupted.
            self._pool = []

    def withdraw(self, names: Sequence[str]) -> None:
        """Frees these weights and the pool, and resets. The next launch makes a new pool."""
        self.weights = {name: self.weights[name] for name in self.weights if name not in names}
        self._pool = []
        self.reset()

    def cancel(self, request: Request) -> None:
        """Drops a request from the queue, or ends its call with the next dispatch."""
        if request in self.waiting:
            self.waiting.remove(request)
        for call in self.live:
            call.is_cancelled |= call.request is request

    def launch(self) -> None:
        """Dispatches the prefill of newly admitted calls and some decode steps, without waiting."""
        if self.in_flight:
            return
        if self.waiting:
            self._pool = self._pool or programs.pool_maker(self.settings, self.mesh)()
            self.admit()
        if self.live:
            self._decode(self._by_base(self.live)[0])

    def collect(self) -> list[tuple[Request, Completion]]:
        """Waits for the dispatch in flight, and returns the requests that it finished."""
        if self.in_flight is None:
            return []
        calls, results = self.in_flight
        self.in_flight = None
        drawn, counts = jax.device_get(results)
        if self.settings.dtype == np.float16:
            _refuse_overflow(drawn.log_probs, counts)
        if self._routes:
            self._routes.fetch()
            drawn = drawn._replace(routes=as_routes(drawn.routes))
        counts = counts.tolist()
        by_row: Any = ([[]] * len(calls) if x is None else x.T.tolist() for x in drawn)
        for call, count, *fields in zip(calls, counts, *by_row, strict=False):
            ids, log_probs, entropies, kept, routes = (values[:count] for values in fields)
            more = Completion(ids, log_probs, entropies, kept=kept, routes=routes)
            call.extend(more, self.settings.stop_ids)
        self._counts["decoded"] += sum(counts)
        self._counts["decode_slots"] += max(counts) * len(counts)
        finished = [call for call in calls if call.finished]
        for call in finished:
            if self._routes:
                self._routes.finish(call)
            if self._states:
                self._states.release(call)
            self.cache.release(call.cached_tokens, call.held)
        self.live = [call for call in self.live if not call.finished]
        return [(call.request, call.completion) for call in finished if not call.is_cancelled]

    def admit(self) -> None:
        """Makes waiting requests live, in order, while there is room, and prefills them."""
        most = max(self.settings.decode_rows)
        if self._states:
            most = min(most, self._states.most_live)
        admitted: list[LiveCall] = []
        while self.waiting and len(self.live) + len(admitted) < most:
            request = self.waiting[0]
            # The last token of a prompt is left to the first decode step, which needs its logits.
            held = self.cache.acquire(request.weights, request.prompt[:-1], request.max_tokens)
            if held is None:
                break
            admitted.append(LiveCall(self.waiting.popleft(), held))
            self._counts["prompt"] += len(request.prompt)
        self.live += admitted
        for calls in self._by_base(admitted):
            self._prefill(calls)
        # Each call goes on in its own copy of a page that its prompt only partly fills.
        partial = [call.held for call in admitted if len(call.held.prefix) > call.held.shared]
        self._copy(LayerPool, [(held.prefix[-1], held.pages[held.shared]) for held in partial])

    def _by_base(self, calls: list[LiveCall]) -> list[list[LiveCall]]:
        """Groups calls that can run in one dispatch, with the oldest call's group first."""
        groups: dict[str, list[LiveCall]] = {}
        for call in calls:
            groups.setdefault(self.weights[call.request.weights].base, []).append(call)
        return list(groups.values())

    def _prefill(self, calls: list[LiveCall]) -> None:
        """Computes what the pool lacks of the calls' prompts, with the largest dispatches first."""
        settings = self.settings
        _, params, adapters = self.weights[calls[0].request.weights]
        stretches, copies = self._states.admit(calls) if self._states else ([], [])
        if self._states:
            stretches = [part for stretch in stretches for part in self._in_tiles(stretch)]
            tiles = [[stretch.span] for stretch in stretches]
        else:
            tiles = settings.attention.cut([Span(c, c.held.cached, c.position) for c in calls])
        self._counts["prefilled"] += sum(stop - start for tile in tiles for _, start, stop in tile)
        sizes = settings.prefill_tiles
        while tiles:
            count = max((size for size in sizes if size <= len(tiles)), default=sizes[0])
            rows, reads = prefill_batch(settings, tiles[:count], count, adapters, stretches[:count])
            del tiles[:count], stretches[:count]
            arguments = (settings, params, self._pool, rows, reads)
            self._pool, routes = dispatch("prefill", programs.prefill, *arguments)
            if self._routes:
                self._routes.note_prefill(rows.slots, routes)
        self._copy(LayerStates, copies)

    def _in_tiles(self, stretch: Stretch) -> list[Stretch]:
        """Cuts a stretch into tiles. Between them, the state waits in the call's own slot."""
        spans = [span for (span,) in self.settings.attention.cut([stretch.span])]
        slots = [stretch.source, *[stretch.span.call.state_slot] * (len(spans) - 1), stretch.target]
        return list(map(Stretch, spans, slots, slots[1:]))

    def _copy(self, kind: type, pairs: list[tuple[int, int]]) -> None:
        """Copies pages or states within the pool, for each pair of a source and a target."""
        pairs += [(SCRATCH, SCRATCH)] * (-len(pairs) % _COPIED_TOGETHER)
        for batch in np.array(pairs, np.int32).reshape(-1, _COPIED_TOGETHER, 2):
            self._pool = dispatch("prefill", programs.copy_within, kind, self._pool, *batch.T)

    def _decode(self, calls: list[LiveCall]) -> None:
        settings = self.settings
        _, params, adapters = self.weights[calls[0].request.weights]
        size = fitting(len(calls), settings.decode_rows)
        # Come back as soon as the rest fit a smaller bucket, or there is room for the queue.
        smaller = max((rows for rows in settings.decode_rows if rows < size), default=0)
        keep_above = max(smaller, len(calls) * 3 // 4) if self.waiting else smaller
        batch = decode_batch(settings, calls, size, adapters, keep_above)
        decode = programs.decoding(settings.joins_weights)
        self._pool, *results = dispatch("decode", decode, settings, params, self._pool, *batch)
        self.in_flight = (calls, results)


def _refuse_overflow(log_probs: np.ndarray, counts: np.ndarray) -> None:
    """Stops at log-probs [steps, rows] that are not finite, as their tokens would be noise."""
    was_drawn = np.arange(len(log_probs))[:, None] < counts
    if not np.isfinite(log_probs[was_drawn]).all():
        raise UserError(
            "The model's activations overflow float16. Set model.dtype=float32, or use a device "
            "that has bfloat16."
        )
