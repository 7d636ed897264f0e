"""Lets every episode run until it needs the model, and only then samples.

What the sampler sees, and in which order, therefore does not depend on the clock. The overlap
mode gives that up: it samples while tools, rewards and endpoints are still at work, and so does
a rollout in which an episode has opened a gateway.
"""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import TypeVar

from jaxagents.config.roles import Role
from jaxagents.rollout.endpoint import Endpoint
from jaxagents.rollout.outages import Retries
from jaxagents.support.threads import in_thread
from jaxagents.types.engine import Completion, Engine, Request
from jaxagents.types.errors import Outage, UserError
from jaxagents.types.tree import Call

T = TypeVar("T")


@dataclass(eq=False)
class _Activity:
    """Holds how many of one episode's scopes are running, and whether sampling waits for them."""

    running: int = 0
    is_detached: bool = False


_ACTIVITY: ContextVar[_Activity] = ContextVar("activity")


@dataclass(eq=False)
class Pending:
    """A Pending is a call that has been asked of the engine, and that episodes can wait for.

    Attributes:
        request: What the engine gets.
        order: The key by which requests are sorted before they are submitted.
        finish: Turns the engine's completion into the call, or raises an `Outage`.
        call: The future of that call.
        waiters: The episode of each scope that waits for it.
    """

    request: Request
    order: tuple
    finish: Callable[[Completion], Call]
    call: asyncio.Future[Call] = field(default_factory=asyncio.Future)
    waiters: list[_Activity] = field(default_factory=list)


class Scheduler:
    """Runs the episodes of one rollout as asyncio tasks, and feeds their requests to the engine.

    It counts the scopes that are running. A scope is a team's function or one child of a gather,
    and it runs unless it waits for the sampler or for its children. At a count of zero, it samples.

    Args:
        engine: What samples.
        overlap: Whether to sample while tools, rewards and endpoints are at work.
        idleness: Gets the time during which the engine samples.
        alone: False if other rollouts share the event loop. Sampling must then not block it.
    """

    def __init__(self, engine: Engine, overlap: bool, idleness: "Idleness", alone: bool) -> None:
        self._engine, self._overlap, self._idleness = engine, overlap, idleness
        self._may_block = alone and not overlap
        self.retries = Retries()
        self.is_blocked = False
        """The gateway's thread sets this if an agent holds up the event loop."""
        self._running = 0
        self._outside = 0  # Waits for tools, and detached episodes. Sampling goes on beside them.
        self._wake_up = asyncio.Event()
        self._crash: BaseException | None = None
        self._queued: list[Pending] = []
        self._abandoned: list[Pending] = []
        self._tasks: set[asyncio.Task] = set()
        self._endpoints: dict[tuple, Endpoint] = {}

    async def run(self) -> None:
        """Samples until every episode has ended, or raises the error that ends the rollout."""
        sampling: dict[Request, Pending] = {}
        try:
            while True:
                await asyncio.sleep(0)  # An interrupt arrives as a cancellation, here.
                while not self._crash and (
                    self._running or (self._outside and not (sampling or self._queued))
                ):
                    self._wake_up.clear()
                    await self._wake_up.wait()
                if self._crash:
                    raise self._crash
                for pending in sorted(self._queued, key=lambda pending: pending.order):
                    sampling[pending.request] = pending
                    self._engine.submit(pending.request)
                self._queued.clear()
                self._cancel_abandoned(sampling)
                if sampling:
                    for request, completion in await self._advance():
                        self._deliver(sampling.pop(request), completion)
                elif not self._outside:
                    return
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _advance(self) -> list[tuple[Request, Completion]]:
        """Lets the engine work, in another thread if the event loop has to go on meanwhile."""
        with self._idleness.during("sampling"):
            if self._may_block:
                return self._engine.advance()
            advancing = asyncio.ensure_future(in_thread(self._engine.advance))
            try:
                return await asyncio.shield(advancing)
            finally:
                await asyncio.wait([advancing])  # An interrupt must not leave the devices in use.

    def _deliver(self, pending: Pending, completion: Completion) -> None:
        """Hands a finished call to the scopes that wait for it, which count as running again."""
        for activity in pending.waiters:
            self.count_running(1, activity)
        try:
            pending.call.set_result(pending.finish(completion))
        except Outage as error:
            pending.call.set_exception(error)

    def _cancel_abandoned(self, sampling: dict[Request, Pending]) -> None:
        """Cancels the abandoned calls. An engine with no `cancel` samples them to their end."""
        cancel = getattr(self._engine, "cancel", None)
        for pending in self._abandoned:
            if cancel and sampling.pop(pending.request, None):
                cancel(pending.request)
        self._abandoned.clear()

    def start(self, episode: Coroutine) -> asyncio.Task:
        """Starts an episode, or other work that calls models. An error in it ends the rollout."""

        def on_end(task: asyncio.Task) -> None:
            if task.cancelled():
                self.user_error("A team's function was cancelled, or let a cancellation out.")
            elif error := task.exception():
                self.crash(error)
            if activity.is_detached:
                self._outside -= 1
            self.count_running(-1, activity)

        activity = _Activity()
        self.count_running(1, activity)
        context = copy_context()
        context.run(_ACTIVITY.set, activity)
        task = context.run(self.spawn, episode)
        task.add_done_callback(on_end)
        return task

    def spawn(self, work: Coroutine) -> asyncio.Task:
        """Starts a task that is cancelled when the rollout ends. It is not counted as running."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def count_running(self, change: int, activity: _Activity | None = None) -> None:
        """Changes the count of an episode's running scopes. By default it is the caller's."""
        activity = activity or _ACTIVITY.get()
        activity.running += change
        if not activity.is_detached:
            self._running += change
        if self._running == 0:
            self._wake_up.set()

    def detach(self) -> None:
        """Stops sampling from waiting for the caller's episode, which may ask at any time."""
        self._overlap = True
        self._may_block = False
        if not (activity := _ACTIVITY.get()).is_detached:
            self.count_running(-activity.running)
            activity.is_detached = True
            self._outside += 1

    def crash(self, error: BaseException) -> BaseException:
        """Ends the rollout with `error`, even if team code catches it, and returns it to raise."""
        self._crash = self._crash or error
        self._wake_up.set()
        return error

    def user_error(self, message: str) -> BaseException:
        """Ends the rollout with a `UserError`, as `crash` does, and returns that to raise."""
        return self.crash(UserError(message))

    def queue(self, pending: Pending) -> Pending:
        """Queues a call for the engine's next batch, and returns it."""
        self._queued.append(pending)
        return pending

    def abandon(self, pending: Pending) -> None:
        """Stops sampling a call whose reply nobody will read."""
        self._abandoned.append(pending)

    async def wait_for(self, pending: Pending) -> Call:
        """Returns a call once it has been sampled. Meanwhile the caller's scope is not running."""
        activity = _ACTIVITY.get()
        if not pending.call.done():
            pending.waiters.append(activity)
            self.count_running(-1)
        try:
            return await asyncio.shield(pending.call)
        except asyncio.CancelledError:
            if not pending.call.done():
                pending.waiters.remove(activity)
                self.count_running(1)
            raise

    async def outside(self, work: Awaitable[T]) -> T:
        """Waits for work that needs no sampler. With overlap, sampling goes on meanwhile."""
        if not self._overlap:
            return await work
        self._outside += 1
        self.count_running(-1)
        try:
            return await work
        finally:
            self._outside -= 1
            self.count_running(1)

    async def ask_endpoint(self, role: Role, timeout: float, request: Request) -> Completion:
        """Sends a request to its role's endpoint at once, as a server makes its own batches."""
        server = (role.url, role.model, role.key_variable, tuple(role.request_fields))
        if server not in self._endpoints:
            self._endpoints[server] = Endpoint(*server, timeout)
        try:
            return await self._endpoints[server].complete(request)
        except Exception as error:  # An outage comes as a completion, so this is something worse.
            self.crash(error)
            raise


class Idleness:
    """Measures how long the sampler sits idle, and what it waits for.

    The causes are `update` while no rollout runs, `teams` while the event loop's thread computes,
    and `tools` for the rest of a rollout. The rollouts in flight share one, and enter it from the
    event loop's thread.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entered = Counter[str]()
        self._seconds = dict.fromkeys(("tools", "teams", "update"), 0.0)
        self._counted_until = time.perf_counter()
        self._cpu_time = 0.0

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        """Marks the time that is spent in the phase `rollout` or `sampling`."""
        self._enter(phase, 1)
        try:
            yield
        finally:
            self._enter(phase, -1)

    def take(self) -> dict[str, float]:
        """Returns the idle seconds by cause since it was last called."""
        with self._lock:
            self._count(cpu_seconds=0.0)
            seconds, self._seconds = self._seconds, dict.fromkeys(self._seconds, 0.0)
        return seconds

    def _enter(self, phase: str, change: int) -> None:
        with self._lock:
            before, self._cpu_time = self._cpu_time, time.thread_time()
            self._count(cpu_seconds=self._cpu_time - before)
            self._entered[phase] += change

    def _count(self, cpu_seconds: float) -> None:
        """Adds the time since the last count to its cause. `cpu_seconds` of it were the teams'."""
        before, self._counted_until = self._counted_until, time.perf_counter()
        passed = self._counted_until - before
        if not self._entered["rollout"]:
            self._seconds["update"] += passed
        elif not self._entered["sampling"]:
            self._seconds["teams"] += min(cpu_seconds, passed)
            self._seconds["tools"] += max(passed - cpu_seconds, 0.0)
