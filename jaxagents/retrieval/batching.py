"""Holds the search tool that episodes await. It batches their queries and caches the hits."""

import asyncio
import math
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Sequence

from jaxagents.retrieval.base import Retriever, check_request
from jaxagents.support.threads import in_thread
from jaxagents.types.tree import Passage

_Hits = tuple[Passage, ...]
_Answer = asyncio.Future[_Hits | Exception]

# Turns of the event loop without a new query, after which a batch leaves. Episodes that woke
# together reach their searches a few turns apart, one for each task or timeout on the way.
_QUIET_TURNS = 8
_PARTS = 8


class BatchedSearch:
    """Sends the queries of concurrent episodes to `retriever` together, and each query once.

    A batch that fails is asked again in eight parts, and so on down to single queries, so only
    the episodes that asked a bad query fail. While a retriever that sets `one_at_a_time` is at
    work, new queries gather for its next batch.

    Event loops in several threads may share it. They share the cache, and batch apart.
    """

    def __init__(
        self, retriever: Retriever, *, batch_size: int = 64, cache_size: int = 10_000
    ) -> None:
        self.retriever = retriever
        self._batch_size = batch_size
        self._cache_size = cache_size
        self._cache: OrderedDict[tuple[str, int], _Hits] = OrderedDict()
        self._cache_lock = threading.Lock()
        self._gathering: dict[asyncio.AbstractEventLoop, dict[int, list[str]]] = {}
        """The queries of each loop's next batch, by their `k`."""
        self._unanswered: dict[tuple[asyncio.AbstractEventLoop, str, int], _Answer] = {}
        self._tasks: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.

    async def __call__(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        """Returns up to `k` hits for each query, best first."""
        check_request(queries, k)
        results = []
        for answer in [self._recall_or_queue(query, k) for query in queries]:
            # Shielded: other episodes may wait for the same query after this one's deadline.
            hits = answer if isinstance(answer, tuple) else await asyncio.shield(answer)
            if isinstance(hits, Exception):
                raise hits
            results.append(list(hits))
        return results

    def _recall_or_queue(self, query: str, k: int) -> _Hits | _Answer:
        """Returns the cached hits, or else a future that gets them when a batch comes back."""
        with self._cache_lock:
            if (query, k) in self._cache:
                self._cache.move_to_end((query, k))
                return self._cache[query, k]
        loop = asyncio.get_running_loop()
        if (loop, query, k) not in self._unanswered:
            if loop not in self._gathering:
                self._gathering[loop] = defaultdict(list)
                earlier = [task for task in list(self._tasks) if task.get_loop() is loop]
                task = loop.create_task(self._gather_and_send(earlier))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
            self._gathering[loop][k].append(query)
            self._unanswered[loop, query, k] = loop.create_future()
        return self._unanswered[loop, query, k]

    async def _gather_and_send(self, earlier: list[asyncio.Task[None]]) -> None:
        """Waits until the batch is full or no more queries join it, and then sends it."""
        loop = asyncio.get_running_loop()
        batches = self._gathering[loop]
        size = self._batch_size
        try:
            if getattr(self.retriever, "one_at_a_time", False):
                size *= _PARTS  # Episodes wait for every batch before theirs, so there are few.
                if earlier:
                    await asyncio.wait(earlier)
            quiet_turns = gathered = 0
            while quiet_turns < _QUIET_TURNS and gathered < size:
                await asyncio.sleep(0)
                count = sum(map(len, batches.values()))
                quiet_turns = quiet_turns + 1 if count == gathered else 0
                gathered = count
        finally:
            del self._gathering[loop]
        await asyncio.gather(*(self._send_parts(batch, k, size) for k, batch in batches.items()))

    async def _send_parts(self, queries: list[str], k: int, size: int) -> None:
        parts = (queries[start : start + size] for start in range(0, len(queries), size))
        await asyncio.gather(*(self._send(part, k) for part in parts))

    async def _send(self, queries: list[str], k: int) -> None:
        """Searches, and gives each query's future its hits or the error."""
        outcomes: list[_Hits | Exception]
        try:
            results = list(map(tuple, await in_thread(self.retriever.search, [*queries], k)))
            if len(results) != len(queries):
                raise RuntimeError(f"{len(queries)} queries got {len(results)} lists of hits.")
        except Exception as error:
            # No query is to blame for a silent server, which may also be at work on them still.
            if len(queries) > 1 and not isinstance(error, ConnectionError):
                await self._send_parts(queries, k, math.ceil(len(queries) / _PARTS))
                return
            outcomes = [error] * len(queries)
        else:
            outcomes = [*results]
            self._remember(queries, k, results)
        for query, outcome in zip(queries, outcomes, strict=True):
            self._unanswered.pop((asyncio.get_running_loop(), query, k)).set_result(outcome)

    def _remember(self, queries: list[str], k: int, results: list[_Hits]) -> None:
        with self._cache_lock:
            for query, hits in zip(queries, results, strict=True):
                self._cache[query, k] = hits
            while len(self._cache) > self._cache_size:
                self._cache.popitem(last=False)
