"""The plain path: the same kernels with our mechanisms taken away, one at a time."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxagents.credit.table import Target
from jaxagents.learning.learner import Learner
from jaxagents.learning.packing import Pack, Trie, build_tries, to_pack
from jaxagents.models.buckets import round_up
from jaxagents.models.sharding import data_devices
from jaxagents.sampling.prefix_cache import Held, PrefixCache
from jaxagents.sampling.replica import Replica
from jaxagents.types.engine import Completion, Request

_BATCH_ROWS = 16


class FixedBatches(Replica):
    """Samples a batch of a fixed size to its end before it returns any reply."""

    def reset(self) -> None:
        super().reset()
        self._settings = replace(self._settings, decode_rows=(_BATCH_ROWS,))
        self._held: list[tuple[Request, Completion]] = []

    def _admit(self) -> None:
        if not self._live:
            super()._admit()

    def collect(self) -> list[tuple[Request, Completion]]:
        self._held += super().collect()
        if self._live:
            return []
        finished, self._held = self._held, []
        return finished


class _Unshared(PrefixCache):
    def __init__(self, size: int, page: int) -> None:
        super().__init__(size, page)
        self._numbers = itertools.count()
        self._root_of: dict[int, str] = {}

    def acquire(self, weights: str, prefix: tuple[int, ...], extra: int) -> Held | None:
        root = f"{weights} {next(self._numbers)}"
        if held := super().acquire(root, prefix, extra):
            self._root_of[held.pages[0]] = root
        return held

    def release(self, weights: str, tokens: Sequence[int], held: Held) -> None:
        super().release(self._root_of.pop(held.pages[0]), tokens, held)


class UnsharedFixedBatches(FixedBatches):
    """Also prefills and stores every prompt by itself."""

    def reset(self) -> None:
        super().reset()
        self._cache = _Unshared(self._settings.pages, self._settings.attention.page)


class PaddedRows(Learner):
    """Gives each call a row of its own, padded to the longest call of the batch."""

    def _packs(self, targets: Sequence[Target]) -> Iterator[tuple[list[Trie], Pack]]:
        budget, devices = max(self._buckets), data_devices(self._mesh)
        rows = [build_tries([target], [budget])[0] for target in targets]
        length = round_up(max((len(row.tokens) for row in rows), default=1), 64)
        count = round_up(max(min(budget // length, 4), 1), devices)
        for start in range(0, len(rows), count):
            some = rows[start : start + count]
            yield some, to_pack(some, count, [length])


PATHS: dict[str, tuple[type[Replica], type[Learner]]] = {
    "plain": (UnsharedFixedBatches, PaddedRows),
    "shared_prefixes": (FixedBatches, PaddedRows),
    "continuous_batching": (Replica, PaddedRows),
    "tree_packing": (Replica, Learner),
}
"""Each path adds one mechanism to the one before. The last is what training uses."""
