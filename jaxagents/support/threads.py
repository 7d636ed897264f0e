"""Runs blocking functions from event loops, and coroutines from blocking code."""

import asyncio
import inspect
import threading
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from jaxagents.types.errors import UserError

T = TypeVar("T")

SHARED_THREADS = 128
"""Blocking calls of all kinds share this many threads."""
RESERVED_THREADS = 8
"""Each kind may have this many even when the shared ones are taken, as by a tool that hangs."""


class Worker:
    """Runs blocking calls in order on one thread, which objects such as database connections need.

    Unlike a pool's thread, it delays neither other calls nor the exit if it hangs.

    Attributes:
        is_idle: False if the caller of the last `run` gave up, and left the thread at work.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future] | None] = SimpleQueue()
        self.is_idle = True
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        """Queues a call for the thread, and returns a future that cannot be cancelled."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._jobs.put((function, future))
        return future

    async def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Returns `function(*args, **kwargs)`, which runs on the thread."""
        future = self.submit(partial(function, *args, **kwargs))
        try:
            return await asyncio.wrap_future(future)
        finally:
            self.is_idle = future.done()

    def close(self, last: Callable[[], Any] | None = None) -> None:
        """Lets the thread end, after the work that it has and then a `last` call."""
        if last:
            self.submit(last)
        self._jobs.put(None)

    def _work(self) -> None:
        for function, future in iter(self._jobs.get, None):
            try:
                future.set_result(function())
            except (StopIteration, SystemExit) as error:  # An asyncio future cannot carry these.
                future.set_exception(RuntimeError(repr(error)))
            except BaseException as error:
                future.set_exception(error)
            del function, future  # An idle thread must not keep arguments or results alive.


class _ThreadQuota:
    """Limits how many threads are busy. The kind of work that has the fewest gets the next one."""

    def __init__(self) -> None:
        self._busy: Counter[Hashable] = Counter()
        self._waiting: dict[Hashable, deque[asyncio.Future[None]]] = {}

    @asynccontextmanager
    async def turn(self, kind: Hashable) -> AsyncIterator[None]:
        """Waits until this kind of work may have a thread, which is busy inside the block."""
        granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(kind, deque()).append(granted)
        self._grant()
        try:
            await granted
            yield
        finally:
            if granted.done() and not granted.cancelled():
                self._busy -= Counter([kind])
                self._grant()

    def _grant(self) -> None:
        while self._waiting:
            kind = min(self._waiting, key=self._busy.__getitem__)
            if self._busy.total() >= SHARED_THREADS and self._busy[kind] >= RESERVED_THREADS:
                return
            granted = self._waiting[kind].popleft()
            if not self._waiting[kind]:
                del self._waiting[kind]
            if not granted.cancelled():
                self._busy[kind] += 1
                granted.set_result(None)


_quotas: WeakKeyDictionary[asyncio.AbstractEventLoop, _ThreadQuota] = WeakKeyDictionary()
_idle_workers: list[Worker] = []


@asynccontextmanager
async def borrowed_worker(kind: Hashable) -> AsyncIterator[Worker]:
    """Yields a worker, once this kind of work may have one.

    A worker that is still at work when the block ends is closed, and no longer counts as busy.
    """
    async with _quotas.setdefault(asyncio.get_running_loop(), _ThreadQuota()).turn(kind):
        try:
            worker = _idle_workers.pop()
        except IndexError:
            worker = Worker()
        try:
            yield worker
        finally:
            if worker.is_idle:
                _idle_workers.append(worker)
            else:
                worker.close()


_ON_QUEUE = ContextVar[Callable[[bool], Any]]("on_queue", default=lambda is_queueing: None)


@contextmanager
def reporting_queues(on_queue: Callable[[bool], Any]) -> Iterator[None]:
    """Gives `on_queue` True or False whenever the code in the block starts or stops `queueing`."""
    token = _ON_QUEUE.set(on_queue)
    try:
        yield
    finally:
        _ON_QUEUE.reset(token)


@contextmanager
def queueing() -> Iterator[None]:
    """Marks a wait for others' work, which does not count against a tool's deadline."""
    on_queue = _ON_QUEUE.get()
    on_queue(True)
    try:
        yield
    finally:
        on_queue(False)


def kind_of(function: Callable[..., Any]) -> Hashable:
    """Returns a key that every closure, partial and bound method of one definition shares."""
    function = function.func if isinstance(function, partial) else function
    if code := getattr(inspect.unwrap(function), "__code__", None):
        return code
    return getattr(function, "__qualname__", type(function).__qualname__)


async def in_thread(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Runs a blocking function off the event loop."""
    async with borrowed_worker(kind_of(function)) as worker:
        return await worker.run(function, *args, **kwargs)


@cache
def _shared_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """Returns the library's one event loop and the thread that runs it, starting both at first."""
    loop = asyncio.new_event_loop()
    # Blocking agents wait for the sampler in these, so they are as many as may decode together.
    loop.set_default_executor(ThreadPoolExecutor(512))

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # Their task passes them on.
                loop.run_forever()

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    return loop, thread


class Job(Generic[T]):
    """Starts a coroutine on the library's one event loop, for blocking code to wait for or cancel.

    The loop has its own thread, so this works inside a notebook's running loop. It lasts, since
    users' semaphores and HTTP clients stay bound to the loop that first used them.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        loop, thread = _shared_loop()
        if thread is threading.current_thread():
            coroutine.close()
            raise UserError("One team can run another only from a blocking tool, not an async one.")
        self._ended = threading.Event()

        async def run() -> T:
            try:
                return await coroutine
            finally:
                self._ended.set()

        self._future = asyncio.run_coroutine_threadsafe(run(), loop)

    def result(self) -> T:
        """Waits for the coroutine, and returns its result. Ctrl-C cancels it."""
        try:
            return self._future.result()
        except KeyboardInterrupt:
            self.cancel()  # The work must stop too, or it would go on using the devices.
            raise

    def cancel(self) -> None:
        """Cancels the coroutine, and waits up to a minute for it to end."""
        self._future.cancel()
        self._ended.wait(timeout=60)


async def on_shared_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine on the library's event loop, and awaits it from another loop."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, _shared_loop()[0]))
