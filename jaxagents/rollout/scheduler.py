"""Lets every episode run until it needs the model, and only then samples.

What the sampler sees, and in which order, therefore does not depend on the clock. The overlap
mode gives that up: it samples while tools, rewards and endpoints are still at work, and so does
a rollout in which an episode has opened a gateway.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, TypeVar

from jaxagents.config.roles import Role
from jaxagents.rollout.endpoint import Endpoint
from jaxagents.rollout.idleness import Idleness
from jaxagents.rollout.outages import Retries
from jaxagents.support.threads import in_thread
from jaxagents.types.engine import Completion, Engine, Request
from jaxagents.types.errors import Outage, UserError
from jaxagents.types.tree import Call

T = TypeVar("T")

_CANCELLED = "A team's function was cancelled, or let a cancellation out."


@dataclass(eq=False)
class _Presence:
    """An episode's part in the count of running scopes."""

    running: int = 0
    is_detached: bool = False


_PRESENCE: ContextVar[_Presence] = ContextVar("presence")


class Pending:
    """A call that one or more episodes are waiting for, or have been served."""

    def __init__(self, request: Request, finish: Callable[[Completion], Call]) -> None:
        self.request = request
        self.finish = finish
        self.call: asyncio.Future[Call] = asyncio.get_running_loop().create_future()
        self.waiters: list[_Presence] = []


class Scheduler:
    def __init__(self, engine: Engine, overlap: bool, idleness: Idleness, alone: bool) -> None:
        """Unless it is `alone`, other steps' rollouts share the event loop."""
        self._engine, self._overlap, self._idleness = engine, overlap, idleness
        self._may_block = alone and not overlap
        self.retries = Retries()
        self._outside = 0  # Scopes that wait for a tool, and that sampling does not wait for.
        self._running = 0  # Scopes that wait for neither the sampler nor their children.
        self.is_blocked = False
        """Set from the gateway's thread, if an agent holds up the event loop."""
        self._quiet = asyncio.Event()
        self._crash: BaseException | None = None
        self._new: list[tuple[Any, Pending]] = []
        self._abandoned: list[Pending] = []
        self._tasks: set[asyncio.Task] = set()
        self._endpoints: dict[tuple, tuple[Engine, dict[Request, asyncio.Future]]] = {}

    def count_running(self, change: int, presence: _Presence | None = None) -> None:
        presence = presence or _PRESENCE.get()
        presence.running += change
        self._running += 0 if presence.is_detached else change
        if self._running == 0:
            self._quiet.set()

    def detach(self) -> None:
        """Sampling no longer waits for this episode, which may ask at any time."""
        presence, self._overlap, self._may_block = _PRESENCE.get(), True, False
        if not presence.is_detached:
            self.count_running(-presence.running)
            presence.is_detached, self._outside = True, self._outside + 1

    def spawn(self, work: Coroutine) -> asyncio.Task:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def start(self, episode: Coroutine) -> asyncio.Task:
        def finished(task: asyncio.Task) -> None:
            if error := (UserError(_CANCELLED) if task.cancelled() else task.exception()):
                self.crash(error)
            self._outside -= presence.is_detached
            self.count_running(-1, presence)

        presence, context = _Presence(), copy_context()
        context.run(_PRESENCE.set, presence)
        self.count_running(1, presence)
        task = context.run(self.spawn, episode)
        task.add_done_callback(finished)
        return task

    def crash(self, error: BaseException) -> BaseException:
        """Ends the rollout with `error`, even if team code catches it."""
        self._crash = self._crash or error
        self._quiet.set()
        return error

    def request(self, order: Any, pending: Pending) -> None:
        self._new.append((order, pending))

    async def wait_for(self, pending: Pending) -> Call:
        presence = _PRESENCE.get()
        if not pending.call.done():
            pending.waiters.append(presence)
            self.count_running(-1)
        try:
            return await asyncio.shield(pending.call)
        except asyncio.CancelledError:
            if not pending.call.done():
                pending.waiters.remove(presence)
                self.count_running(1)
            raise

    async def outside(self, work: Awaitable[T]) -> T:
        """Waits for work that does not use the sampler."""
        if not self._overlap:
            return await work
        self._outside += 1
        self.count_running(-1)
        try:
            return await work
        finally:
            self._outside -= 1
            self.count_running(1)

    async def remote(self, role: Role, timeout: float, request: Request) -> Completion:
        """Sends a request to its role's endpoint at once, as a server makes its own batches."""
        server = (role.url, role.model, role.key_variable, tuple(role.request_fields))
        if server not in self._endpoints:
            self._endpoints[server] = Endpoint(*server, timeout), {}
        endpoint, waiting = self._endpoints[server]
        if not waiting:
            self.spawn(self._collect(endpoint, waiting))
        waiting[request] = completion = asyncio.get_running_loop().create_future()
        endpoint.submit(request)
        return await completion

    async def _collect(self, endpoint: Engine, waiting: dict[Request, asyncio.Future]) -> None:
        try:
            while waiting:
                for request, completion in await in_thread(endpoint.advance):
                    if not (answer := waiting.pop(request)).cancelled():
                        answer.set_result(completion)
        except Exception as error:
            self.crash(error)
        finally:
            endpoint.reset()

    async def _advance(self) -> list[tuple[Request, Completion]]:
        if self._may_block:
            return self._engine.advance()
        advancing = asyncio.ensure_future(in_thread(self._engine.advance))
        try:
            return await asyncio.shield(advancing)
        finally:
            await asyncio.wait([advancing])  # An interrupt must not leave the devices in use.

    def abandon(self, pending: Pending) -> None:
        """Stops sampling a call whose reply nobody will read."""
        self._abandoned.append(pending)

    def _drop_abandoned(self, sampling: dict[Request, Pending]) -> None:
        """Cancels the abandoned calls that are being sampled.

        An engine with no `cancel` samples them to their end.
        """
        cancel = getattr(self._engine, "cancel", None)
        for pending in self._abandoned:
            if cancel and sampling.pop(pending.request, None):
                cancel(pending.request)
        self._abandoned.clear()

    async def run(self) -> None:
        """Returns once every episode has ended."""
        sampling: dict[Request, Pending] = {}
        try:
            while True:
                await asyncio.sleep(0)  # An interrupt arrives as a cancellation, here.
                while not self._crash and (
                    self._running or (self._outside and not (sampling or self._new))
                ):
                    self._quiet.clear()
                    await self._quiet.wait()
                if self._crash:
                    raise self._crash
                for _, pending in sorted(self._new, key=lambda item: item[0]):
                    sampling[pending.request] = pending
                    self._engine.submit(pending.request)
                self._new.clear()
                self._drop_abandoned(sampling)
                if not sampling and self._outside:
                    continue
                if not sampling:
                    return
                with self._idleness.during("sampling"):
                    finished = await self._advance()
                for request, completion in finished:
                    pending = sampling.pop(request)
                    for presence in pending.waiters:
                        self.count_running(1, presence)
                    try:
                        pending.call.set_result(pending.finish(completion))
                    except Outage as error:
                        pending.call.set_exception(error)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
