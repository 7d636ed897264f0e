"""A stateful environment, rebuilt for each branch that takes a step of its own."""

from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from jaxagents.rollout.credentials import secret_arguments
from jaxagents.rollout.replay import Use, copy_of
from jaxagents.rollout.scope import EpisodeState
from jaxagents.rollout.tools import describe, name_of, run_tool
from jaxagents.support.threads import Worker, kind_of
from jaxagents.types.errors import ActionError, Outage, UserError
from jaxagents.types.tree import Place, Task


class _Stepped(NamedTuple):
    result: Any
    mistake: ActionError | None
    snapshot: list[Any]
    """Empty if the environment takes none."""


class Environment:
    """Stands in for the object that `team.env` opened. Await each method call.

    A step that another branch has taken is served from the tree. Before a step of its own, a
    branch catches up: by `restore(snapshot)` if the object has `snapshot` and `restore`, or else
    by repeating the steps that it was served. After an outage, a new object catches up likewise.
    """

    def __init__(self, state: EpisodeState, factory: partial, task: Task) -> None:
        self._state, self._factory = state, factory
        self._secrets_among = partial(secret_arguments, task=task, episode=state.episode)
        self._object: Any = None
        self._worker: Worker | None = None
        self._history: list[tuple[str, tuple, dict, _Stepped | None]] = []
        """The calls that bring a new object to the episode's present, with their results."""
        self._taken = 0
        """How many of them the object has had."""
        self._was_rebuilt = self._has_diverged = False
        self._last_place: Place = ()

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        if method.startswith("_"):
            raise AttributeError(method)
        return partial(self._step, method)

    async def _step(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        scope, place = self._state.next_place(shared=False)
        self._refuse_race(place)
        stepped_here = False

        name = f"{name_of(self._factory)}.{method}"
        given = copy_of((method, args, kwargs))  # The step may change its arguments.

        async def try_step() -> _Stepped:
            try:
                await self._catch_up()
                result, mistake = await self._attempt(method, args, kwargs)
                restores = hasattr(self._object, "snapshot") and hasattr(self._object, "restore")
                snapshot = [await self._run("snapshot", (), {})] if restores else []
            except Outage:
                await self._discard()
                raise
            return _Stepped(result, mistake, snapshot)

        async def take_step() -> _Stepped:
            nonlocal stepped_here
            stepped_here = True
            service = kind_of(self._factory), method
            stepped = await self._state.replay.with_retries(service, try_step)
            if self._has_diverged:
                raise Outage(f"{name} had an outage, and its environment could not be rebuilt.")
            return stepped

        def unwrap(stepped: _Stepped) -> Any:
            if stepped.snapshot:
                self._history = [("restore", tuple(stepped.snapshot), {}, None)]
                self._taken = 0
            else:
                self._history.append((*given, copy_of(stepped)))
            if stepped_here:
                self._taken = len(self._history)
            if stepped.mistake:
                raise stepped.mistake
            return stepped.result

        factory = self._factory
        secrets = self._secrets_among(factory.func, factory.args, factory.keywords)
        secrets += self._secrets_among(getattr(factory.func, method, None), (None, *args), kwargs)
        use = Use(name, describe([args, kwargs]), take_step)
        return await self._state.use(scope, place, use, unwrap, secrets)

    async def _catch_up(self) -> None:
        if self._worker is None:
            self._worker = Worker()
            self._state.closers.append(self._close)
        if self._object is None:
            self._object = await self._on_worker(self._factory, (), {})
        while self._taken < len(self._history):
            method, args, kwargs, expected = self._history[self._taken]
            self._taken += 1
            result, _ = await self._attempt(method, *copy_of((args, kwargs)))
            if expected is None or describe(result) == describe(expected.result):
                continue
            if not self._was_rebuilt:
                message = (
                    f"{name_of(self._factory)}.{method} gave another result when it was repeated "
                    "for a fork. Seed the environment from the task, or give it `snapshot` and "
                    "`restore`."
                )
                raise self._state.replay.scheduler.crash(UserError(message))
            # The episode cannot go on with this object, but it still shows if the fault recurs.
            self._has_diverged = True

    async def _discard(self) -> None:
        """Closes and forgets the object.

        After an outage the object's state is unknown, so a further try builds a new one.
        """
        assert self._worker is not None
        if self._worker.is_idle:
            with suppress(ActionError, Outage):
                await self._close()
        else:  # It is still at its step, and is closed once that ends.
            self._worker.close(getattr(self._object, "close", None))
        self._object = self._worker = None
        self._taken, self._was_rebuilt = 0, True

    async def _attempt(self, method: str, args: tuple, kwargs: dict) -> tuple[Any, Any]:
        try:
            return await self._run(method, args, kwargs), None
        except ActionError as mistake:  # The team may go on, and the state may have changed.
            return None, mistake

    async def _run(self, method: str, args: tuple, kwargs: dict) -> Any:
        return await self._on_worker(getattr(self._object, method), args, kwargs)

    async def _on_worker(self, function: Callable, args: tuple, kwargs: dict) -> Any:
        assert self._worker is not None
        timeout = self._state.config.tool_timeout
        return await run_tool(function, args, kwargs, timeout, self._worker)

    async def _close(self) -> None:
        if self._worker is None:
            return
        with closing(self._worker):
            try:
                if hasattr(self._object, "close"):
                    await self._run("close", (), {})
            finally:
                self._worker = None

    def _refuse_race(self, place: Place) -> None:
        # A place alternates positions in a scope with children of a gather.
        pairs = enumerate(zip(place, self._last_place, strict=False))
        parting = next((index for index, (here, last) in pairs if here != last), 0)
        self._last_place = place
        if parting % 2:
            message = "Parallel children of team.gather cannot share an environment."
            raise self._state.replay.scheduler.crash(UserError(message))
