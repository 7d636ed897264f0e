"""Runs tools under a deadline, and describes their arguments so that a replay can be checked."""

import asyncio
import dataclasses
import errno
import inspect
import io
import json
import shutil
import socket
import ssl
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from http.client import HTTPException
from types import MemberDescriptorType
from typing import Any, TypeVar

import httpx
import numpy as np

from jaxagents.rollout.outages import MissedDeadline, RateLimited
from jaxagents.support.threads import Worker, borrowed_worker, call_reporting_queues, kind_of
from jaxagents.support.web import is_rate_limit, status_of
from jaxagents.types.errors import ActionError, Outage, UserError
from jaxagents.types.tree import Reply

F = TypeVar("F", bound=Callable[..., Any])

_SERVERS_REFUSALS = (401, 402, 403, 408, 429)
_IO_ERRORS = (OSError, HTTPException, httpx.TransportError, asyncio.CancelledError, Outage)
_NETWORK_ERRORS = (ConnectionError, TimeoutError, socket.gaierror, socket.herror, ssl.SSLError)
_LOCAL_ERRORS = (
    *(FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError),
    *(ChildProcessError, ProcessLookupError, shutil.Error, io.UnsupportedOperation),
)
_OUTAGE_CODES = (
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH),
    *(errno.EADDRNOTAVAIL, errno.ENOTCONN, errno.ESTALE, errno.EIO, errno.EAGAIN),
    *(errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EMFILE, errno.ENFILE),
)
"""The system's codes for a network that fails, or a machine that has run out of something."""


class ToolError(ActionError):
    """A tool raised an error that is no outage, so what the policy gave it is to blame."""


def tool(
    *,
    timeout: float = 0,
    score_timeout: bool = False,
    outages: tuple[type[Exception], ...] | type[Exception] = (),
) -> Callable[[F], F]:
    """Gives a tool or a reward its own deadline, and its own kinds of outage.

    Args:
        timeout: Seconds. By default, `rollout.tool_timeout`.
        score_timeout: Set it where the policy decides how long the tool takes, as with code that it
            wrote. A timeout is then an `ActionError` at once, with no further try.
        outages: Errors that count as outages, as a network's do.
    """

    def mark(function: F) -> F:
        vars(function).update(deadline=(timeout, score_timeout), outages=outages)
        return function

    return mark


def blamed(function: Callable, error: BaseException) -> Outage | ToolError:
    """What an error in a tool stands for: an outage, or else the policy's mistake."""
    message = f"{name_of(function)} raised {type(error).__name__}: {error}"
    declared = getattr(getattr(function, "func", function), "outages", ())
    is_outage = isinstance(error, declared) or _is_io(error)
    kind = RateLimited if is_rate_limit(error) else Outage
    found = kind(message) if is_outage else _as_mistake(error, message)
    found.__cause__ = error
    return found


def _is_io(error: BaseException) -> bool:
    """HTTP clients have errors of their own, which wrap a transport's or carry a response."""
    if isinstance(error, ExceptionGroup):
        return all(map(_is_io, error.exceptions))
    if status := status_of(error):
        return status >= 500 or status in _SERVERS_REFUSALS
    if isinstance(error, _IO_ERRORS) and not _is_local(error):
        return True
    return error.__cause__ is not None and _is_io(error.__cause__)


def _is_local(error: BaseException) -> bool:
    """Says whether an error is about a file or a program, which a reply may have named wrongly."""
    if isinstance(error, _LOCAL_ERRORS):
        return True
    code = error.errno if isinstance(error, OSError) else None
    is_outage = isinstance(error, _NETWORK_ERRORS) or code in _OUTAGE_CODES
    return code in errno.errorcode and not is_outage


def _as_mistake(error: BaseException, message: str) -> ToolError:
    """Of the error's own type too, so that a team can catch it as either."""
    if not isinstance(error, Exception):  # asyncio would take a SystemExit for its own end.
        return ToolError(message)
    try:
        kind: Any = type("ToolError", (ToolError, type(error)), {"__str__": lambda _: message})
        mistake = kind.__new__(kind, *error.args)
    except TypeError:  # Some types cannot be extended.
        return ToolError(message)
    vars(mistake).update(vars(error))
    # Built-in errors keep their details, such as a SyntaxError's line, outside `vars`.
    for name, slot in inspect.getmembers(type(error)):
        if isinstance(slot, MemberDescriptorType):
            with suppress(AttributeError, TypeError):
                setattr(mistake, name, getattr(error, name))
    return mistake


def checked_by(check: Callable[..., Any]) -> Callable[[F], F]:
    """`check` gets the tool's options when a run starts, and may refuse them."""

    def mark(function: F) -> F:
        function.check = check  # type: ignore[attr-defined]
        return function

    return mark


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)


async def run_tool(
    function: Callable[..., Any],
    args: tuple,
    kwargs: Mapping[str, Any],
    default_timeout: float,
    worker: Worker | None = None,
) -> Any:
    """Calls a tool once, under its deadline. Any other error than ours is `blamed`.

    The deadline starts once the tool has a thread, and again after it has queued for the sandbox.
    """
    seconds, scored = getattr(getattr(function, "func", function), "deadline", (0, False))
    seconds = seconds or default_timeout
    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    lent = nullcontext(worker) if worker else borrowed_worker(kind_of(function))
    loop = asyncio.get_running_loop()

    def set_clock(is_queueing: bool) -> None:
        with suppress(RuntimeError):  # The deadline has passed, and the thread runs on.
            deadline.reschedule(None if is_queueing else loop.time() + seconds)

    def on_queue(is_queueing: bool) -> None:
        loop.call_soon_threadsafe(set_clock, is_queueing)

    try:
        async with asyncio.timeout(seconds if is_async else None) as deadline:
            if is_async:
                return await function(*args, **kwargs)
            async with lent as thread:
                set_clock(False)
                result = await thread.run(
                    call_reporting_queues, on_queue, partial(function, *args, **kwargs)
                )
            return await result if inspect.isawaitable(result) else result
    except (ActionError, Outage, UserError):
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if task and task.cancelling():  # A real cancellation, not one that leaked out of the tool.
            raise
        if deadline.expired():
            message = f"{name_of(function)} took over {seconds:g} s"
            since = (deadline.when() or loop.time()) - seconds
            raise (ActionError(message) if scored else MissedDeadline(message, since)) from None
        raise blamed(function, error) from error


def describe(value: Any) -> str:
    """Text that is equal for equal arguments, whichever episode built them."""
    return json.dumps(_plain(value), ensure_ascii=False)


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Reply):
        return value.text
    if isinstance(value, np.ndarray):
        return _plain(value.tolist()) if value.dtype.kind not in "biuf" else value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(describe, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    # A repr that holds an address differs between equal objects.
    return name_of(value) if " at 0x" in (text := repr(value)) else text
