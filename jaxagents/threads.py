"""Bridges between blocking code and event loops."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def _start(function: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except StopIteration as error:  # An asyncio future cannot carry it, and would hang.
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    # Unlike a pool's worker, a hung daemon thread delays neither other calls nor the exit.
    threading.Thread(target=work, daemon=True).start()
    return future


async def in_thread(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Runs a blocking function off the event loop."""
    return await asyncio.wrap_future(_start(lambda: function(*args, **kwargs)))


def run_to_end(coroutine: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run` that also works inside a running loop, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        in_loop = False
    else:
        in_loop = True
    if not in_loop:
        return asyncio.run(coroutine)

    started: Future[asyncio.Task[Any]] = Future()

    async def announce() -> T:
        task = asyncio.current_task()
        assert task is not None
        started.set_result(task)
        return await coroutine

    done = _start(lambda: asyncio.run(announce()))
    try:
        return done.result()
    except KeyboardInterrupt:
        # Interrupting a cell must stop the work too, or it would go on using the devices.
        if not done.done():
            task = started.result()
            task.get_loop().call_soon_threadsafe(task.cancel)
            done.exception()
        raise
