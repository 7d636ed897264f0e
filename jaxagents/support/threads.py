"""Bridges between blocking code and event loops."""

import asyncio
import inspect
import threading
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from jaxagents.types.errors import UserError

T = TypeVar("T")

SHARED_THREADS = 128
OWN_THREADS = 8
"""What each kind of work may have even when the shared ones are taken, as by a tool that hangs."""


class Worker:
    """One thread for a series of blocking calls, which objects such as database connections need.

    Unlike a pool's thread, it delays neither other calls nor the exit if it hangs.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future] | None] = SimpleQueue()
        self.is_idle = True
        threading.Thread(target=self._work, daemon=True).start()

    async def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._jobs.put((partial(function, *args, **kwargs), future))
        try:
            return await asyncio.wrap_future(future)
        finally:
            self.is_idle = future.done()

    def close(self, last: Callable[[], Any] | None = None) -> None:
        """Lets the thread end, after the work that it has and then a `last` call."""
        if last:
            self._jobs.put((last, Future()))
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


class _Lending:
    """Shares the threads out. Whichever kind of work has the fewest gets the next one."""

    def __init__(self) -> None:
        self._busy: Counter[Hashable] = Counter()
        self._waiting: dict[Hashable, deque[asyncio.Future[None]]] = {}

    @asynccontextmanager
    async def turn(self, kind: Hashable) -> AsyncIterator[None]:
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
            if self._busy.total() >= SHARED_THREADS and self._busy[kind] >= OWN_THREADS:
                return
            granted = self._waiting[kind].popleft()
            if not self._waiting[kind]:
                del self._waiting[kind]
            if not granted.cancelled():
                self._busy[kind] += 1
                granted.set_result(None)


_lendings: WeakKeyDictionary[asyncio.AbstractEventLoop, _Lending] = WeakKeyDictionary()
_idle: list[Worker] = []


@asynccontextmanager
async def borrowed_worker(kind: Hashable) -> AsyncIterator[Worker]:
    """Waits for a thread. One that is left while still at work no longer counts as taken."""
    async with _lendings.setdefault(asyncio.get_running_loop(), _Lending()).turn(kind):
        try:
            worker = _idle.pop()
        except IndexError:
            worker = Worker()
        try:
            yield worker
        finally:
            if worker.is_idle:
                _idle.append(worker)
            else:
                worker.close()


_this_thread = threading.local()


def told_of_queues(on_queue: Callable[[bool], Any], function: Callable[[], T]) -> T:
    """Calls `function`, and tells `on_queue` when it starts and stops `queueing`."""
    _this_thread.on_queue = on_queue
    try:
        return function()
    finally:
        del _this_thread.on_queue


@contextmanager
def queueing() -> Iterator[None]:
    """Marks a wait for others' work, which does not count against a tool's deadline."""
    on_queue = getattr(_this_thread, "on_queue", lambda is_queueing: None)
    on_queue(True)
    try:
        yield
    finally:
        on_queue(False)


def kind_of(function: Callable[..., Any]) -> Hashable:
    """The same for every closure, partial or bound method of one definition."""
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
    """A coroutine that runs on the library's one event loop.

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
        try:
            return self._future.result()
        except KeyboardInterrupt:
            self.cancel()  # The work must stop too, or it would go on using the devices.
            raise

    def cancel(self) -> None:
        self._future.cancel()
        self._ended.wait(timeout=60)


async def on_shared_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """From another event loop."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, _shared_loop()[0]))


def run_to_end(coroutine: Coroutine[Any, Any, T]) -> T:
    return Job(coroutine).result()
