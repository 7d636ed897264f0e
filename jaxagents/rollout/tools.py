"""Runs a tool under its deadline, says whose fault its errors are, and finds its secrets."""

import asyncio
import errno
import inspect
import io
import json
import shutil
import socket
import ssl
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from http.client import HTTPException
from types import MemberDescriptorType
from typing import Any, TypeVar

import httpx

from jaxagents.rollout.outages import MissedDeadline, RateLimited
from jaxagents.support.describe import describe, name_of
from jaxagents.support.secrets import distinctive, remember_for_a_while, secrets_in
from jaxagents.support.threads import Worker, borrowed_worker, kind_of, reporting_queues
from jaxagents.support.web import is_rate_limit, status_of
from jaxagents.types.errors import ActionError, Outage, UserError
from jaxagents.types.tree import Episode, Task

F = TypeVar("F", bound=Callable[..., Any])

_OUTAGE_STATUSES = (401, 402, 403, 408, 429)
"""These HTTP statuses are outages, and so is every one from 500 up."""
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
"""These are the codes of a network that fails, or of a machine that has run out of something."""


class ToolError(ActionError):
    """A tool raised an error that is no outage, so what the policy gave it is to blame."""


def tool(
    *,
    timeout: float = 0,
    score_timeout: bool = False,
    outages: tuple[type[Exception], ...] | type[Exception] = (),
) -> Callable[[F], F]:
    """Returns a decorator that gives a tool or a reward its own deadline and kinds of outage.

    A function needs no decorator to be a tool. This one does not change how it is called.

    Args:
        timeout: The deadline in seconds. By default it is `rollout.tool_timeout`.
        score_timeout: Set it where the policy decides how long the tool takes, as with code that it
            wrote. A timeout is then an `ActionError` at once, with no further try.
        outages: Error types that count as outages, as a network's errors do. The call is then tried
            again. Any other error in a tool is the policy's mistake.

    Example:
        @jaxagents.tool(timeout=5, outages=sqlite3.OperationalError)
        def look_up(name):
            return database.execute("SELECT city FROM people WHERE name = ?", [name]).fetchall()

        rows = await team.use(look_up, reply.text)
    """

    def mark(function: F) -> F:
        vars(function).update(deadline=(timeout, score_timeout), outages=outages)
        return function

    return mark


def blamed(function: Callable, error: BaseException) -> Outage | ToolError:
    """Returns what to raise for an error in a tool: an outage, or else the policy's mistake."""
    message = f"{name_of(function)} raised {type(error).__name__}: {error}"
    declared = getattr(getattr(function, "func", function), "outages", ())
    is_outage = isinstance(error, declared) or _is_io(error)
    outage_type = RateLimited if is_rate_limit(error) else Outage
    verdict = outage_type(message) if is_outage else _as_mistake(error, message)
    verdict.__cause__ = error
    return verdict


def _is_io(error: BaseException) -> bool:
    """Says whether an error, or its cause, comes from a network, a server or a failing machine.

    HTTP clients have errors of their own, which wrap a transport's error or carry a response.
    """
    if isinstance(error, ExceptionGroup):
        return all(map(_is_io, error.exceptions))
    if status := status_of(error):
        return status >= 500 or status in _OUTAGE_STATUSES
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
    """Returns a `ToolError` that also has the error's own type, so a team can catch either."""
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


async def run_tool(
    function: Callable[..., Any],
    args: tuple,
    kwargs: Mapping[str, Any],
    default_timeout: float,
    worker: Worker | None = None,
) -> Any:
    """Calls a tool once, under its deadline. An error that is not the library's is `blamed`.

    A blocking tool runs in `worker`, or else in a thread that is borrowed for this call.
    The deadline starts once the tool has a thread, and again after it has queued for the sandbox.
    """
    seconds, scores_timeout = getattr(getattr(function, "func", function), "deadline", (0, False))
    seconds = seconds or default_timeout
    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    thread_lease = nullcontext(worker) if worker else borrowed_worker(kind_of(function))
    loop = asyncio.get_running_loop()

    def set_clock(is_queueing: bool) -> None:
        with suppress(RuntimeError):  # The deadline has passed, and the thread runs on.
            deadline.reschedule(None if is_queueing else loop.time() + seconds)

    def on_queue(is_queueing: bool) -> None:
        loop.call_soon_threadsafe(set_clock, is_queueing)

    def call_in_thread() -> Any:
        with reporting_queues(on_queue):
            return function(*args, **kwargs)

    try:
        async with asyncio.timeout(seconds if is_async else None) as deadline:
            if is_async:
                with reporting_queues(on_queue):
                    return await function(*args, **kwargs)
            async with thread_lease as thread:
                set_clock(False)
                result = await thread.run(call_in_thread)
            return await result if inspect.isawaitable(result) else result
    except (ActionError, Outage, UserError):
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if task and task.cancelling():  # A real cancellation, not one that leaked out of the tool.
            raise
        if deadline.expired():
            message = f"{name_of(function)} took over {seconds:g} s"
            if scores_timeout:
                raise ActionError(message) from None
            raise MissedDeadline(message, (deadline.when() or loop.time()) - seconds) from None
        raise blamed(function, error) from error


def secret_arguments(
    function: Any, arguments: str, task: Task, episode: Episode, is_method: bool = False
) -> tuple[str, ...]:
    """Returns the secrets among a tool's arguments, and has the process mask them from now on.

    `arguments` is `describe([args, kwargs])`, which for a method has no `self`. Defaults and a
    partial's keywords count too. A value that the task or a model supplied is no secret, whatever
    its parameter is called.
    """
    parameters: Mapping[str, inspect.Parameter] = {}
    with suppress(TypeError, ValueError):  # Some built-in functions have no signature.
        parameters = inspect.signature(function).parameters
    defaults = {name: p.default for name, p in parameters.items() if isinstance(p.default, str)}
    by_name = json.loads(describe(defaults | getattr(function, "keywords", {})))
    args, kwargs = json.loads(arguments)
    by_name |= dict(zip(parameters, [None, *args] if is_method else args, strict=False)) | kwargs
    if not (candidates := secrets_in(by_name)):
        return ()
    texts = [task.question, describe(task)]
    for call in episode.calls:
        texts += [call.reply.text, *(c["function"]["arguments"] for c in call.reply.calls)]
    supplied = "\0".join(texts).casefold()
    secrets = sorted(secret for secret in candidates if secret.casefold() not in supplied)
    remember_for_a_while(distinctive(secrets))
    return tuple(secrets)
