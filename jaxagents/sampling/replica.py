"""One copy of the sampler: its queue, its live calls and its pool, on its own devices."""

from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxagents.buckets import fitting, pad_sets, round_up
from jaxagents.generation import Completion, Request
from jaxagents.model.architecture import Architecture
from jaxagents.model.decoder import Params
from jaxagents.model.sharding import splits_heads
from jaxagents.sampling import kernels
from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.pool import CHUNK, REPLY_CHUNK, Reads, Replies, plan_reads
from jaxagents.sampling.prefix_cache import SCRATCH, PrefixCache
from jaxagents.stopwatch import dispatch

_PREFILL_TILE = 32
_DECODE_TILE = 8


@dataclass(frozen=True)
class SamplerSettings:
    arch: Architecture
    vocab: int
    stop_ids: tuple[int, ...]
    max_length: int
    """The longest prompt plus reply."""
    dtype: Any = jnp.float32
    pool_tokens: int = 16_384
    decode_rows: tuple[int, ...] = (8, 16, 32, 64)
    prefill_tokens: tuple[int, ...] = (32, 128, 512)
    steps_per_dispatch: int = 16


class Replica:
    def __init__(self, settings: SamplerSettings, mesh: Mesh, counts: Counter[str]) -> None:
        self.mesh = mesh
        self.weights: dict[str, Params] = {}
        self._settings = settings
        self._counts = counts
        self._pool: kernels.Pool = []
        self.reset()

    def reset(self) -> None:
        self.waiting: deque[Request] = deque()
        self._live: list[LiveCall] = []
        self._cache = PrefixCache(self._settings.pool_tokens + 1)
        self._in_flight: tuple[list[LiveCall], kernels.Drawn] | None = None
        if self._pool and self._pool[0].keys.is_deleted():  # A dispatch was interrupted.
            self._pool = []

    def free_pool(self) -> None:
        self._pool = []
        self.reset()

    def launch(self) -> None:
        """Dispatches the prefill of newly admitted calls and some decode steps, without waiting."""
        if self.waiting:
            self._pool = self._pool or self._empty_pool()
            self._admit()
        if self._live:
            weights = self._live[0].request.weights
            self._decode(weights, [call for call in self._live if call.request.weights == weights])

    def collect(self) -> list[tuple[Request, Completion]]:
        if self._in_flight is None:
            return []
        calls, drawn = self._in_flight
        self._in_flight = None
        tokens, log_probs, entropies, counts = (x.T.tolist() for x in jax.device_get(drawn))
        for row, call in enumerate(calls):
            n = counts[row]
            call.extend(
                tokens[row][:n], log_probs[row][:n], entropies[row][:n], self._settings.stop_ids
            )
        self._counts["decoded"] += sum(counts)
        self._counts["decode_slots"] += max(counts) * len(counts)
        finished = [call for call in calls if call.finished]
        for call in finished:
            self._cache.release(call.request.weights, call.cached_tokens, call.slots)
        self._live = [call for call in self._live if not call.finished]
        return [(call.request, call.completion) for call in finished]

    def _empty_pool(self) -> kernels.Pool:
        settings, arch = self._settings, self._settings.arch
        shape = (settings.pool_tokens + 1, arch.kv_heads, arch.head_size)
        spec = PartitionSpec(None, "tensor" if splits_heads(arch, self.mesh) else None)
        return kernels.empty_pool(
            arch.layers, shape, settings.dtype, NamedSharding(self.mesh, spec)
        )

    def _admit(self) -> None:
        unfilled: dict[str, list[tuple[LiveCall, int]]] = {}
        while self.waiting and len(self._live) < max(self._settings.decode_rows):
            request = self.waiting[0]
            # The last token of a prompt is left to the first decode step, which needs its logits.
            held = self._cache.acquire(request.weights, request.prompt[:-1], request.max_tokens)
            if held is None:
                break
            call = LiveCall(self.waiting.popleft(), held[0])
            self._live.append(call)
            unfilled.setdefault(request.weights, []).append((call, held[1]))
            self._counts["prompt"] += len(request.prompt)
        for weights, calls in unfilled.items():
            self._prefill(weights, calls)

    def _prefill(self, weights: str, calls: list[tuple[LiveCall, int]]) -> None:
        settings = self._settings
        capacity = round_up(4 * settings.max_length, CHUNK)
        tiles = _cut_into_tiles(calls, capacity)
        sizes = sorted(-(-tokens // _PREFILL_TILE) for tokens in settings.prefill_tokens)
        while tiles:
            count = max((size for size in sizes if size <= len(tiles)), default=sizes[0])
            batch, tiles = tiles[:count], tiles[count:]
            inputs = np.zeros((3, count, _PREFILL_TILE), np.int32)
            for index, tile in enumerate(batch):
                runs: list[Any] = [
                    (call.request.prompt[start:stop], range(start, stop), call.slots[start:stop])
                    for call, start, stop in tile
                ]
                filled = np.concatenate(runs, axis=1)
                inputs[:, index, : filled.shape[1]] = filled
                self._counts["prefilled"] += filled.shape[1]
            paths = [[(c.slots[:stop], stop - start) for c, start, stop in tile] for tile in batch]
            reads = plan_reads(paths, count, _PREFILL_TILE, capacity)
            state = (settings.arch, self.weights[weights], self._pool)
            self._pool = dispatch("prefill", kernels.prefill, *state, inputs.reshape(3, -1), reads)

    def _decode(self, weights: str, calls: list[LiveCall]) -> None:
        settings = self._settings
        size = fitting(len(calls), settings.decode_rows)
        # What a choice allows depends on its last token, which the host must see first.
        constrained = any(call.request.choices for call in calls)
        steps = 1 if constrained else settings.steps_per_dispatch
        # Come back as soon as the rest fit a smaller bucket, or there is room for the queue.
        smaller = max((rows for rows in settings.decode_rows if rows < size), default=0)
        keep_above = max(smaller, len(calls) * 3 // 4) if self.waiting else smaller
        rows = kernels.DecodeRows(
            tokens=np.zeros(size, np.int32),
            positions=np.zeros(size, np.int32),
            budgets=np.zeros(size, np.int32),
            temperatures=np.ones(size, np.float32),
            ignore_eos=np.zeros(size, bool),
            allowed=pad_sets([call.allowed for call in calls], size),
            slots=np.full((settings.steps_per_dispatch, size), SCRATCH, np.int32),
            uniforms=np.zeros((settings.steps_per_dispatch, size), np.float32),
            keep_above=np.int32(keep_above),
        )
        for row, call in enumerate(calls):
            position, drawn = call.position, len(call.completion.ids)
            budget = min(steps, call.request.max_tokens - drawn)
            rows.tokens[row], rows.positions[row] = call.last_token, position
            rows.budgets[row] = budget
            rows.temperatures[row] = call.request.temperature
            rows.ignore_eos[row] = call.request.ignore_eos
            rows.slots[:budget, row] = call.slots[position : position + budget]
            rows.uniforms[:budget, row] = call.uniforms[drawn : drawn + budget]
        reads = _plan_decoding(calls, size, settings)
        state = (
            settings.arch,
            settings.vocab,
            settings.stop_ids,
            self.weights[weights],
            self._pool,
        )
        self._pool, result = dispatch("decode", kernels.decode, *state, rows, *reads)
        self._in_flight = (calls, result)


def _plan_decoding(
    calls: list[LiveCall], size: int, settings: SamplerSettings
) -> tuple[Reads, Replies]:
    """What `size` rows read, of which the first are `calls`."""
    room = round_up(settings.max_length, REPLY_CHUNK)
    replies = Replies(np.full((size, room), SCRATCH, np.int32), np.zeros(size, np.int32))
    prompts = []
    for row, call in enumerate(calls):
        start = replies.starts[row] = len(call.request.prompt) - 1
        replies.slots[row, : len(call.slots) - start] = call.slots[start:]
        prompts.append((call.slots[:start], 1))
    tile = int(np.gcd(size, _DECODE_TILE))
    tiles = [prompts[first : first + tile] for first in range(0, len(prompts), tile)]
    capacity = round_up(min(tile * settings.max_length, settings.pool_tokens), CHUNK)
    return plan_reads(tiles, size // tile, tile, capacity), replies


def _cut_into_tiles(
    calls: list[tuple[LiveCall, int]], capacity: int
) -> list[list[tuple[LiveCall, int, int]]]:
    """Cuts the uncached spans of prompts into tiles that each read at most `capacity` slots."""
    tiles: list[list[tuple[LiveCall, int, int]]] = []
    room = reads = 0
    for call, start in calls:
        while start < call.position:
            if room == 0 or reads + call.position > capacity:
                tiles.append([])
                room, reads = _PREFILL_TILE, 0
            stop = min(start + room, call.position)
            tiles[-1].append((call, start, stop))
            room, reads, start = room - (stop - start), reads + stop, stop
    return tiles
