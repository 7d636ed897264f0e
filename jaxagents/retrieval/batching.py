"""The search tool that episodes await: it batches their queries and remembers the answers."""

import asyncio
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Sequence

from jaxagents.retrieval.base import Retriever, check_request
from jaxagents.support.threads import in_thread
from jaxagents.types.tree import Passage

_Hits = tuple[Passage, ...]
_Answer = asyncio.Future[_Hits | Exception]
_Waiting = dict[str, _Answer]

# Turns of the event loop without a new query, after which a batch leaves. Episodes that woke
# together reach their searches a few turns apart, one for each task or timeout on the way.
_QUIET_TURNS = 8
_PARTS = 8


class BatchedSearch:
    """Sends the queries of concurrent episodes to `retriever` together, and each query once.

    A batch that fails is asked again in eight parts, and so on down to single queries, so only
    the episodes that asked a bad query fail. While a retriever that sets `one_at_a_time` is at
    work, new queries gather for its next batch.
    """

    def __init__(
        self, retriever: Retriever, *, batch_size: int = 64, cache_size: int = 10_000
    ) -> None:
        self.retriever = retriever
        self._batch_size = batch_size
        self._cache_size = cache_size
        self._cache: OrderedDict[tuple[str, int], _Hits] = OrderedDict()
        self._cache_lock = threading.Lock()  # Loops in several threads may share this tool.
        self._gathering: dict[asyncio.AbstractEventLoop, dict[int, _Waiting]] = {}
        self._unanswered: dict[tuple[asyncio.AbstractEventLoop, str, int], _Answer] = {}
        self._tasks: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.

    async def __call__(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        check_request(queries, k)
        found = []
        for answer in [self._recall_or_queue(query, k) for query in queries]:
            # Shielded: other episodes may wait for the same query after this one's deadline.
            hits = answer if isinstance(answer, tuple) else await asyncio.shield(answer)
            if isinstance(hits, Exception):
                raise hits
            found.append(list(hits))
        return found

    def _recall_or_queue(self, query: str, k: int) -> _Hits | _Answer:
        with self._cache_lock:
            if (query, k) in self._cache:
                self._cache.move_to_end((query, k))
                return self._cache[query, k]
        loop = asyncio.get_running_loop()
        if (key := (loop, query, k)) not in self._unanswered:
            if loop not in self._gathering:
                self._gathering[loop] = defaultdict(dict)
                earlier = [task for task in list(self._tasks) if task.get_loop() is loop]
                task = loop.create_task(self._gather_and_send(loop, earlier))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
            self._unanswered[key] = self._gathering[loop][k][query] = loop.create_future()
            self._unanswered[key].add_done_callback(lambda _: self._unanswered.pop(key))
        return self._unanswered[key]

    async def _gather_and_send(
        self, loop: asyncio.AbstractEventLoop, earlier: list[asyncio.Task[None]]
    ) -> None:
        by_k, size = self._gathering[loop], self._batch_size
        try:
            if getattr(self.retriever, "one_at_a_time", False):
                size *= _PARTS  # Episodes wait for every batch before theirs, so there are few.
                if earlier:
                    await asyncio.wait(earlier)
            quiet, seen = 0, 0
            while quiet < _QUIET_TURNS and seen < size:
                await asyncio.sleep(0)
                count = sum(map(len, by_k.values()))
                quiet, seen = quiet + 1 if count == seen else 0, count
        finally:
            del self._gathering[loop]
        await asyncio.gather(*(self._send_parts(waiting, k, size) for k, waiting in by_k.items()))

    async def _send_parts(self, waiting: _Waiting, k: int, size: int) -> None:
        items = list(waiting.items())
        parts = (dict(items[start : start + size]) for start in range(0, len(items), size))
        await asyncio.gather(*(self._send(part, k) for part in parts))

    async def _send(self, waiting: _Waiting, k: int) -> None:
        outcomes: list[_Hits | Exception]
        try:
            answers = [
                tuple(hits) for hits in await in_thread(self.retriever.search, [*waiting], k)
            ]
            if len(answers) != len(waiting):
                raise RuntimeError(f"{len(waiting)} queries got {len(answers)} lists of hits.")
        except Exception as error:
            # No query is to blame for a silent server, which may also be at work on them still.
            if len(waiting) > 1 and not isinstance(error, ConnectionError):
                await self._send_parts(waiting, k, -(-len(waiting) // _PARTS))
                return
            outcomes = [error] * len(waiting)
        else:
            outcomes = [*answers]
            self._remember(list(waiting), k, answers)
        for answer, outcome in zip(waiting.values(), outcomes, strict=True):
            answer.set_result(outcome)

    def _remember(self, queries: list[str], k: int, answers: list[_Hits]) -> None:
        with self._cache_lock:
            for query, hits in zip(queries, answers, strict=True):
                self._cache[query, k] = hits
            while len(self._cache) > self._cache_size:
                self._cache.popitem(last=False)
