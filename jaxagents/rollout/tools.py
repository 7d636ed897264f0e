"""Runs tools under a deadline, and describes their arguments so that a replay can be checked."""

import asyncio
import dataclasses
import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, TypeVar

import numpy as np

from jaxagents.support.threads import Worker, borrowed_worker, kind_of
from jaxagents.types.errors import ActionError
from jaxagents.types.tree import Reply

F = TypeVar("F", bound=Callable[..., Any])


class ToolOutage(Exception):
    """A tool failed through no fault of the policy. The episode is excluded."""


def tool(*, timeout: float, score_timeout: bool = False) -> Callable[[F], F]:
    """Gives a tool its own deadline, in seconds.

    Set `score_timeout` where the policy decides how long the tool takes, as with code that it
    wrote. A timeout is then its mistake and not an outage, so hanging is no way out of losing.
    """

    def mark(function: F) -> F:
        function.deadline = (timeout, score_timeout)  # type: ignore[attr-defined]
        return function

    return mark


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
    """Raises only `ActionError` or `ToolOutage`. The deadline starts once it has a thread."""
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
    except ActionError:
        raise
    except (Exception, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if task and task.cancelling():  # A real cancellation, not one that leaked out of the tool.
            raise
        if deadline.expired():
            kind = ActionError if scored else ToolOutage
            raise kind(f"{name_of(function)} took over {seconds:g} s") from None
        raise ToolOutage(f"{name_of(function)} raised {type(error).__name__}: {error}") from error


def describe(value: Any) -> str:
    """Text that is equal for equal arguments, whichever episode built them."""
    return json.dumps(_plain(value), ensure_ascii=False)


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Reply):
        return value.text
    if isinstance(value, np.ndarray):
        return value.tolist()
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
