"""Bridges between blocking code and event loops."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, TypeVar

from jaxagents.errors import UserError

T = TypeVar("T")


class Worker:
    """One thread for a series of blocking calls, which objects such as database connections need.

    Unlike a pool's thread, it delays neither other calls nor the exit if it hangs.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future] | None] = SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    async def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._jobs.put((partial(function, *args, **kwargs), future))
        return await asyncio.wrap_future(future)

    def close(self) -> None:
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


_idle: list[Worker] = []


async def in_thread(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Runs a blocking function off the event loop, and never makes it wait for a thread."""
    try:
        worker = _idle.pop()
    except IndexError:
        worker = Worker()
    try:
        result = await worker.run(function, *args, **kwargs)
    except BaseException:
        worker.close()  # It may still be busy.
        raise
    _idle.append(worker)
    return result


@cache
def _shared_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # Their task passes them on.
                loop.run_forever()

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    return loop, thread


def run_to_end(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine on the library's one event loop, and waits for it.

    The loop has its own thread, so this works inside a notebook's running loop. It lasts, since
    users' semaphores and HTTP clients stay bound to the loop that first used them.
    """
    loop, thread = _shared_loop()
    if thread is threading.current_thread():
        coroutine.close()
        raise UserError("One team can run another only from a blocking tool, not an async one.")
    ended = threading.Event()

    async def run() -> T:
        try:
            return await coroutine
        finally:
            ended.set()

    future = asyncio.run_coroutine_threadsafe(run(), loop)
    try:
        return future.result()
    except KeyboardInterrupt:
        # The work must stop too, or it would go on using the devices.
        future.cancel()
        ended.wait(timeout=60)
        raise
