"""The search tool that episodes await: it batches their queries and remembers the answers."""

import asyncio
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Sequence

from jaxagents.retrieval.base import Retriever, check_request
from jaxagents.support.threads import in_thread
from jaxagents.types.tree import Passage

_Hits = tuple[Passage, ...]
_Waiting = dict[str, asyncio.Future[_Hits | Exception]]

# Turns of the event loop without a new query, after which a batch leaves. Episodes that woke
# together reach their searches a few turns apart, one for each task or timeout on the way.
_QUIET_TURNS = 8
_PARTS = 8
_PATIENCE_OVER_SLOWEST = 4
_MOST_PATIENCE_OVER_LEAST = 8


class BatchedSearch:
    """Sends the queries of concurrent episodes to `retriever` together.

    A batch that fails is asked again in eight parts, and so on down to single queries, so only
    the episodes that asked a bad query fail. The same happens to a batch still unanswered after
    `patience` seconds (more, once the retriever has proved slow), and the first answer counts.
    That is the only use of the clock. A retriever that computes in this process sets
    `always_answers`, since asking it again would only slow it down.
    """

    def __init__(
        self,
        retriever: Retriever,
        *,
        batch_size: int = 64,
        cache_size: int = 10_000,
        patience: float = 2.0,
    ) -> None:
        self.retriever = retriever
        self._batch_size = batch_size
        self._cache_size = cache_size
        self._patience = patience
        # One answer that waited out a restart must not stretch it past the episodes' deadlines.
        self._most_patience = _MOST_PATIENCE_OVER_LEAST * patience
        self._cache: OrderedDict[tuple[str, int], _Hits] = OrderedDict()
        self._cache_lock = threading.Lock()  # Loops in several threads may share this tool.
        self._gathering: dict[asyncio.AbstractEventLoop, dict[int, _Waiting]] = {}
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

    def _recall_or_queue(self, query: str, k: int) -> _Hits | asyncio.Future[_Hits | Exception]:
        with self._cache_lock:
            if (query, k) in self._cache:
                self._cache.move_to_end((query, k))
                return self._cache[query, k]
        loop = asyncio.get_running_loop()
        if loop not in self._gathering:
            self._gathering[loop] = defaultdict(dict)
            task = loop.create_task(self._gather_and_send(loop))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return self._gathering[loop][k].setdefault(query, loop.create_future())

    async def _gather_and_send(self, loop: asyncio.AbstractEventLoop) -> None:
        by_k = self._gathering[loop]
        try:
            quiet, seen = 0, 0
            while quiet < _QUIET_TURNS and seen < self._batch_size:
                await asyncio.sleep(0)
                count = sum(map(len, by_k.values()))
                quiet, seen = quiet + 1 if count == seen else 0, count
        finally:
            del self._gathering[loop]
        await asyncio.gather(
            *(self._send_parts(waiting, k, self._batch_size) for k, waiting in by_k.items())
        )

    async def _send_parts(self, waiting: _Waiting, k: int, size: int) -> None:
        items = list(waiting.items())
        parts = (dict(items[start : start + size]) for start in range(0, len(items), size))
        await asyncio.gather(*(self._send(part, k) for part in parts))

    async def _send(self, waiting: _Waiting, k: int) -> None:
        whole = asyncio.create_task(self._ask(waiting, k))
        try:
            may_hang = not getattr(self.retriever, "always_answers", False)
            await asyncio.wait([whole], timeout=self._patience if may_hang else None)
            if len(waiting) > 1 and not all(answer.done() for answer in waiting.values()):
                await self._send_parts(waiting, k, -(-len(waiting) // _PARTS))
            else:
                await whole
        finally:
            whole.cancel()

    async def _ask(self, waiting: _Waiting, k: int) -> None:
        """Settles the queries. An error settles only a query that was asked alone."""
        started = time.monotonic()
        outcomes: list[_Hits | Exception]
        try:
            answers = [
                tuple(hits) for hits in await in_thread(self.retriever.search, [*waiting], k)
            ]
            if len(answers) != len(waiting):
                raise RuntimeError(f"{len(waiting)} queries got {len(answers)} lists of hits.")
        except Exception as error:
            if len(waiting) > 1:
                return
            outcomes = [error]
        else:
            outcomes = [*answers]
            self._remember(list(waiting), k, answers)
            self._allow_for(time.monotonic() - started)
        for answer, outcome in zip(waiting.values(), outcomes, strict=True):
            if not answer.done():
                answer.set_result(outcome)

    def _allow_for(self, seconds: float) -> None:
        wanted = min(_PATIENCE_OVER_SLOWEST * seconds, self._most_patience)
        self._patience = max(self._patience, wanted)

    def _remember(self, queries: list[str], k: int, answers: list[_Hits]) -> None:
        with self._cache_lock:
            for query, hits in zip(queries, answers, strict=True):
                self._cache[query, k] = hits
            while len(self._cache) > self._cache_size:
                self._cache.popitem(last=False)
