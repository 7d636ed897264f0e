"""Tracks the states that an environment goes through, which the branches of a tree share.

Each step leads from one version of the environment to the next. The live object is at one version,
and the first episode to take a step from there takes the object with it. If a fork lies before that
step, other branches will start from the same version, so a snapshot stays behind.
"""

import asyncio
import enum
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from jaxagents.rollout.replay import Branches, copy_of
from jaxagents.rollout.tools import run_tool
from jaxagents.support.threads import Worker
from jaxagents.types.errors import ActionError, Outage


class Repeat(enum.Enum):
    """Says what a new object does about an earlier step, if it catches up with no snapshot."""

    AGAIN = enum.auto()
    """It takes the step again, and must get the same result."""
    SKIP = enum.auto()
    """It leaves the step out, which changed nothing."""
    NEVER = enum.auto()
    """It cannot catch up, as the step changed something outside the object."""


@dataclass(frozen=True)
class Step:
    """Holds one method call on an environment.

    If it `may_print_the_time`, its effect repeats but its result need not, as with a shell command.
    """

    method: str
    args: tuple = ()
    kwargs: dict = field(default_factory=dict)
    repeat: Repeat = Repeat.AGAIN
    may_print_the_time: bool = False


class Instance:
    """Holds one live object of an environment, and the thread in which its blocking methods run."""

    def __init__(self, timeout: float) -> None:
        self._worker, self._timeout = Worker(), timeout
        self._object: Any = None

    async def open(self, factory: Callable[[], Any]) -> None:
        """Makes the object."""

        async def make() -> None:
            self._object = await self._call(factory)

        await _to_its_end(make())

    @property
    def takes_snapshots(self) -> bool:
        """Says whether the object has `snapshot` and `restore`."""
        return hasattr(self._object, "snapshot") and hasattr(self._object, "restore")

    async def add_snapshot(self, version: "Version") -> None:
        """Gives a version its snapshot. The object's later steps cannot change it."""

        async def add() -> None:
            try:
                version.snapshots.append(_unshared(await self._call(self._object.snapshot)))
            except ActionError as mistake:
                version.snapshot_mistake = mistake
                raise

        await _to_its_end(add())

    async def restore(self, snapshot: Any) -> None:
        """Gives the object the state of a snapshot."""
        await self._call(self._object.restore, _unshared(snapshot))

    async def take(self, step: Step) -> tuple[Any, ActionError | None]:
        """Returns `(result, mistake)`. A mistake is still a step, as it may change the state."""
        args, kwargs = copy_of((step.args, step.kwargs))  # The method may change them.
        try:
            return await self._call(getattr(self._object, step.method), *args, **kwargs), None
        except ActionError as mistake:
            return None, mistake

    async def close(self) -> None:
        """Calls the object's `close` if it has one, and ends its thread."""
        close = getattr(self._object, "close", None)
        if not self._worker.is_idle:  # It is still at a step, and is closed once that ends.
            self._worker.close(close)
            return
        with closing(self._worker), suppress(ActionError, Outage):
            if close:
                await self._call(close)

    async def _call(self, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        return await run_tool(function, args, kwargs, self._timeout, self._worker)


async def _to_its_end(work: Coroutine) -> None:
    """Finishes work even if the caller is cancelled, so that what it makes can still be closed."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    finally:
        await asyncio.gather(task, return_exceptions=True)


def _unshared(snapshot: Any) -> Any:
    """Returns a copy of a snapshot. One with `close` stands for something outside, and stays."""
    return snapshot if hasattr(snapshot, "close") else copy_of(snapshot)


@dataclass(eq=False, repr=False)
class Version:
    """A Version is the state of an environment after some steps.

    Attributes:
        before: The version that `step` was taken from. The first version has none.
        step: The step that led here.
        result: What that step returned.
        mistake: The policy's mistake, if the step raised one instead.
        branches: Which way the episodes that reach this version went at the forks before it.
        lineage: A digest of the steps that led here.
        instance: The live object, while it is in this state.
        snapshots: Has the snapshot, if one was taken here. A snapshot may be any value, even None.
        snapshot_mistake: Why the policy's work could not be copied. Every branch then fails alike.
        was_lost: Whether an outage took the object while it was in this state.
        lock: Is held while the object is being taken from here.
    """

    before: "Version | None" = None
    step: Step = field(default_factory=lambda: Step(""))
    result: Any = None
    mistake: ActionError | None = None
    branches: Branches = frozenset()
    lineage: str = ""
    instance: Instance | None = None
    snapshots: list[Any] = field(default_factory=list)
    snapshot_mistake: ActionError | None = None
    was_lost: bool = False
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def __deepcopy__(self, memo: dict) -> "Version":
        return self  # The episodes that are served a step share the version that it led to.

    def since_snapshot(self) -> tuple["Version", list["Version"]]:
        """Returns the latest version with a snapshot, or else the first, and those after it."""
        version, later = self, []
        while version.before and not version.snapshots:
            later.append(version)
            version = version.before
        return version, later[::-1]

    async def close_instance(self) -> None:
        """Closes the live object, if it is here."""
        instance, self.instance = self.instance, None
        if instance:
            await instance.close()

    async def free_snapshots(self, timeout: float) -> None:
        """Forgets any snapshot, after calling its `close` if it has one."""
        while self.snapshots:
            if close := getattr(self.snapshots.pop(), "close", None):
                with suppress(ActionError, Outage):
                    await run_tool(close, (), {}, timeout)
