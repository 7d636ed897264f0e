"""Runs tools under a deadline, and describes their arguments so that a replay can be checked."""

import asyncio
import dataclasses
import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from http.client import HTTPException
from types import MemberDescriptorType
from typing import Any, TypeVar
from urllib.error import HTTPError

import httpx
import numpy as np

from jaxagents.support.threads import Worker, borrowed_worker, kind_of
from jaxagents.types.errors import ActionError, Outage, UserError
from jaxagents.types.tree import Reply

F = TypeVar("F", bound=Callable[..., Any])

_SERVERS_REFUSALS = (401, 402, 403, 408, 429)
_IO_ERRORS = (OSError, HTTPException, httpx.TransportError, asyncio.CancelledError, Outage)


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
            wrote. A timeout is then its mistake, so hanging is no way out of losing.
        outages: Errors that exclude the episode, as I/O errors do.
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
    found = Outage(message) if is_outage else _as_mistake(error, message)
    found.__cause__ = error
    return found


def _is_io(error: BaseException) -> bool:
    """HTTP clients have errors of their own, which wrap a transport's or carry a response."""
    if isinstance(error, ExceptionGroup):
        return all(map(_is_io, error.exceptions))
    status = getattr(getattr(error, "response", None), "status_code", None)
    status = error.code if isinstance(error, HTTPError) else status
    if isinstance(status, int):
        return status >= 500 or status in _SERVERS_REFUSALS
    if isinstance(error, _IO_ERRORS):
        return True
    return error.__cause__ is not None and _is_io(error.__cause__)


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
    """Any other error than ours is `blamed`. The deadline starts once it has a thread."""
    seconds, scored = getattr(getattr(function, "func", function), "deadline", (0, False))
    seconds = seconds or default_timeout
    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    lent = nullcontext(worker) if worker else borrowed_worker(kind_of(function))
    try:
        async with asyncio.timeout(seconds if is_async else None) as deadline:
            if is_async:
                return await function(*args, **kwargs)
            async with lent as thread:
                deadline.reschedule(asyncio.get_running_loop().time() + seconds)
                result = await thread.run(function, *args, **kwargs)
            return await result if inspect.isawaitable(result) else result
    except (ActionError, Outage, UserError):
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if task and task.cancelling():  # A real cancellation, not one that leaked out of the tool.
            raise
        if deadline.expired():
            kind = ActionError if scored else Outage
            raise kind(f"{name_of(function)} took over {seconds:g} s") from None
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
