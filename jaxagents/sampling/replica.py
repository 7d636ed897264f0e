"""One copy of the sampler: its queue, its live calls and its pool, on its own devices."""

from collections import Counter, deque
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxagents.models.buckets import fitting
from jaxagents.models.decoder import Params
from jaxagents.sampling import programs
from jaxagents.sampling.batches import decode_batch, prefill_batch, prefill_sizes
from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.pool import LayerPool, Span
from jaxagents.sampling.prefix_cache import SCRATCH, PrefixCache
from jaxagents.sampling.programs import SamplerSettings
from jaxagents.sampling.recurrent import LayerStates
from jaxagents.sampling.routes import RouteLog, as_routes
from jaxagents.sampling.state_cache import StateCache, Stretch
from jaxagents.support.stopwatch import dispatch
from jaxagents.types.engine import Completion, Request
from jaxagents.types.errors import UserError

_COPIED_TOGETHER = 32


class Weights(NamedTuple):
    """What one dispatch runs on: a whole model, and any adapters that its rows choose among."""

    base: str
    params: Params
    adapters: tuple[str, ...] = ()


class Replica:
    def __init__(self, settings: SamplerSettings, mesh: Mesh, counts: Counter[str]) -> None:
        self.mesh = mesh
        self.weights: dict[str, Weights] = {}
        self._settings = settings
        self._counts = counts
        self._pool: programs.Pool = []
        self.reset()

    def reset(self) -> None:
        self.waiting: deque[Request] = deque()
        self._live: list[LiveCall] = []
        settings = self._settings
        arch, pages = settings.arch, (settings.pages, settings.attention.page)
        self._states = StateCache(settings.state_slots, *pages) if arch.delta else None
        self._routes = RouteLog(*pages) if arch.experts else None
        self._cache = PrefixCache(*pages, self._states.forget if self._states else None)
        self._in_flight: tuple[list[LiveCall], Any] | None = None
        if self._pool and self._pool[0][0].is_deleted():  # A dispatch was interrupted.
            self._pool = []

    def free_pool(self) -> None:
        self._pool = []
        self.reset()

    def cancel(self, request: Request) -> None:
        """Drops a request from the queue, or ends its call with the next dispatch."""
        if request in self.waiting:
            self.waiting.remove(request)
        for call in self._live:
            call.is_cancelled |= call.request is request

    def launch(self) -> None:
        """Dispatches the prefill of newly admitted calls and some decode steps, without waiting."""
        if self._in_flight:
            return
        if self.waiting:
            self._pool = self._pool or programs.pool_maker(self._settings, self.mesh)()
            self._admit()
        if self._live:
            self._decode(self._by_base(self._live)[0])

    def collect(self) -> list[tuple[Request, Completion]]:
        if self._in_flight is None:
            return []
        calls, results = self._in_flight
        self._in_flight = None
        drawn, counts = jax.device_get(results)
        if self._settings.dtype == np.float16:
            _refuse_overflow(drawn.log_probs, counts)
        if self._routes:
            self._routes.fetch()
            drawn = drawn._replace(routes=as_routes(drawn.routes))
        counts = counts.tolist()
        columns: Any = ([[]] * len(calls) if x is None else x.T.tolist() for x in drawn)
        for call, n, *own in zip(calls, counts, *columns, strict=False):
            ids, log_probs, entropies, kept, routes = (values[:n] for values in own)
            more = Completion(ids, log_probs, entropies, kept=kept, routes=routes)
            call.extend(more, self._settings.stop_ids)
            call.finished |= call.is_cancelled
        self._counts["decoded"] += sum(counts)
        self._counts["decode_slots"] += max(counts) * len(counts)
        finished = [call for call in calls if call.finished]
        for call in finished:
            if self._routes:
                self._routes.finish(call)
            if self._states:
                self._states.release(call)
            self._cache.release(call.request.weights, call.cached_tokens, call.held)
        self._live = [call for call in self._live if not call.finished]
        return [(call.request, call.completion) for call in finished if not call.is_cancelled]

    def _by_base(self, calls: list[LiveCall]) -> list[list[LiveCall]]:
        groups: dict[str, list[LiveCall]] = {}
        for call in calls:
            groups.setdefault(self.weights[call.request.weights].base, []).append(call)
        return list(groups.values())

    def _admit(self) -> None:
        before, most = len(self._live), max(self._settings.decode_rows)
        most = min(most, self._states.most_live) if self._states else most
        while self.waiting and len(self._live) < most:
            request = self.waiting[0]
            # The last token of a prompt is left to the first decode step, which needs its logits.
            held = self._cache.acquire(request.weights, request.prompt[:-1], request.max_tokens)
            if held is None:
                break
            self._live.append(LiveCall(self.waiting.popleft(), held))
            self._counts["prompt"] += len(request.prompt)
        for calls in self._by_base(self._live[before:]):
            self._prefill(calls)
        self._copy_last_pages(self._live[before:])

    def _prefill(self, calls: list[LiveCall]) -> None:
        settings, weights = self._settings, self.weights[calls[0].request.weights]
        stretches, copies = self._states.admit(calls) if self._states else ([], [])
        if self._states:
            stretches = [part for stretch in stretches for part in self._in_tiles(stretch)]
            tiles = [[stretch.span] for stretch in stretches]
        else:
            tiles = settings.attention.cut([Span(c, c.held.cached, c.position) for c in calls])
        self._counts["prefilled"] += sum(stop - start for tile in tiles for _, start, stop in tile)
        sizes = prefill_sizes(settings)
        while tiles:
            count = max((size for size in sizes if size <= len(tiles)), default=sizes[0])
            batch = prefill_batch(
                settings, tiles[:count], count, weights.adapters, stretches[:count]
            )
            tiles, stretches = tiles[count:], stretches[count:]
            state = (settings, weights.params, self._pool)
            self._pool, routes = dispatch("prefill", programs.prefill, *state, *batch)
            if self._routes:
                self._routes.note_prefill(batch[0].slots, routes)
        self._copy(LayerStates, copies)

    def _in_tiles(self, stretch: Stretch) -> list[Stretch]:
        """Between tiles, the state waits in the call's own slot."""
        spans = [span for (span,) in self._settings.attention.cut([stretch.span])]
        slots = [stretch.source, *[stretch.span.call.slot] * (len(spans) - 1), stretch.target]
        return list(map(Stretch, spans, slots, slots[1:]))

    def _copy_last_pages(self, calls: list[LiveCall]) -> None:
        """Gives each call its own copy of a page that its prompt only partly fills."""
        held = [call.held for call in calls if len(call.held.prefix) > call.held.shared]
        self._copy(LayerPool, [(one.prefix[-1], one.pages[one.shared]) for one in held])

    def _copy(self, kind: type, pairs: list[tuple[int, int]]) -> None:
        pairs += [(SCRATCH, SCRATCH)] * (-len(pairs) % _COPIED_TOGETHER)
        for some in np.array(pairs, np.int32).reshape(-1, _COPIED_TOGETHER, 2):
            self._pool = dispatch("prefill", programs.copy_within, kind, self._pool, *some.T)

    def _decode(self, calls: list[LiveCall]) -> None:
        settings, weights = self._settings, self.weights[calls[0].request.weights]
        size = fitting(len(calls), settings.decode_rows)
        # Come back as soon as the rest fit a smaller bucket, or there is room for the queue.
        smaller = max((rows for rows in settings.decode_rows if rows < size), default=0)
        keep_above = max(smaller, len(calls) * 3 // 4) if self.waiting else smaller
        batch = decode_batch(settings, calls, size, weights.adapters, keep_above)
        state = (settings, weights.params, self._pool)
        decode = programs.decoding(settings.joins_weights)
        self._pool, *results = dispatch("decode", decode, *state, *batch)
        self._in_flight = (calls, results)


def _refuse_overflow(log_probs: np.ndarray, counts: np.ndarray) -> None:
    """Stops at log-probs [steps, rows] that are not finite, as their tokens would be noise."""
    was_drawn = np.arange(len(log_probs))[:, None] < counts
    if not np.isfinite(log_probs[was_drawn]).all():
        raise UserError(
            "The model's activations overflow float16. Set model.dtype=float32, or use a device "
            "that has bfloat16."
        )
