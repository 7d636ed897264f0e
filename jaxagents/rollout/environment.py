"""Runs an environment that has state, and rebuilds it for each branch that takes its own steps."""

from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from jaxagents.rollout.replay import Use, copy_of
from jaxagents.rollout.scope import EpisodeState
from jaxagents.rollout.tools import run_tool, secret_arguments
from jaxagents.support.describe import describe, name_of
from jaxagents.support.threads import Worker, kind_of
from jaxagents.types.errors import ActionError, Outage
from jaxagents.types.tree import Place, Task


class _Stepped(NamedTuple):
    """Holds what one step gave. The tree stores it, and serves it to other branches."""

    result: Any
    mistake: ActionError | None
    snapshot: tuple
    """This holds the snapshot after the step, or nothing if the environment takes none."""


class Environment:
    """Stands in for the object that `team.env` opened. Each method call on it is an async step.

    A step that another branch has taken is served from the tree. Before a step of its own, a
    branch catches up: by `restore(snapshot)` if the object has `snapshot` and `restore`, or else
    by repeating the steps that it was served. After an outage, a new object catches up likewise.

    Every member here is private, as any public name stands for a method of the object.
    """

    def __init__(self, state: EpisodeState, factory: partial, task: Task) -> None:
        self._state, self._factory, self._task = state, factory, task
        self._object: Any = None
        self._worker: Worker | None = None
        self._history: list[tuple[str, tuple, dict, _Stepped | None]] = []
        """These calls bring a new object up to date. Each is (method, args, kwargs, result)."""
        self._applied = 0
        """This is how many calls of the history the object has had."""
        self._was_rebuilt = False
        self._has_diverged = False
        self._last_place: Place = ()

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        if method.startswith("_"):
            raise AttributeError(method)
        return partial(self._step, method)

    async def _step(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Returns the result of one method call, which is taken here or served from the tree."""
        scope, place = self._state.next_place(is_tool=True)
        self._refuse_race(place)
        name = f"{name_of(self._factory)}.{method}"
        step = copy_of((method, args, kwargs))  # The method may change its arguments.
        was_taken_here = False

        async def take() -> _Stepped:
            nonlocal was_taken_here
            was_taken_here = True
            attempt = partial(self._try_step, method, args, kwargs)
            service = (kind_of(self._factory), method)
            stepped = await self._state.replay.with_retries(service, attempt)
            if self._has_diverged:
                raise Outage(f"{name} had an outage, and its environment could not be rebuilt.")
            return stepped

        def unwrap(stepped: _Stepped) -> Any:
            if stepped.snapshot:
                self._history = [("restore", stepped.snapshot, {}, None)]
                self._applied = 0
            else:
                self._history.append((*step, copy_of(stepped)))
            if was_taken_here:
                self._applied = len(self._history)
            if stepped.mistake:
                raise stepped.mistake
            return stepped.result

        arguments = describe([args, kwargs])
        use = Use(name, arguments, take, self._secrets_of_step(method, arguments))
        return await self._state.use(scope, place, use, unwrap)

    def _secrets_of_step(self, method: str, arguments: str) -> tuple[str, ...]:
        """Returns the secrets among the factory's arguments and among those of one step."""
        factory = self._factory
        find = partial(secret_arguments, task=self._task, episode=self._state.episode)
        in_factory = find(factory.func, describe([factory.args, factory.keywords]))
        return in_factory + find(getattr(factory.func, method, None), arguments, is_method=True)

    async def _try_step(self, method: str, args: tuple, kwargs: dict) -> _Stepped:
        """Brings the object up to date and takes a step. An outage discards the object."""
        try:
            await self._catch_up()
            result, mistake = await self._call_method(method, args, kwargs)
            restores = hasattr(self._object, "snapshot") and hasattr(self._object, "restore")
            snapshot = (await self._on_worker(self._object.snapshot),) if restores else ()
        except Outage:
            await self._discard()
            raise
        return _Stepped(result, mistake, snapshot)

    async def _catch_up(self) -> None:
        """Makes the object if there is none, and gives it the part of the history that it lacks."""
        if self._worker is None:
            self._worker = Worker()
            self._state.closers.append(self._close)
        if self._object is None:
            self._object = await self._on_worker(self._factory)
        while self._applied < len(self._history):
            method, args, kwargs, expected = self._history[self._applied]
            self._applied += 1
            result, _ = await self._call_method(method, *copy_of((args, kwargs)))
            if expected is None or describe(result) == describe(expected.result):
                continue
            if not self._was_rebuilt:
                raise self._state.replay.scheduler.user_error(
                    f"{name_of(self._factory)}.{method} gave another result when it was repeated "
                    "for a fork. Seed the environment from the task, or give it `snapshot` and "
                    "`restore`."
                )
            # The episode cannot go on with this object, but it still shows if the outage recurs.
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
        self._applied = 0
        self._was_rebuilt = True

    async def _call_method(self, method: str, args: tuple, kwargs: dict) -> tuple[Any, Any]:
        """Returns `(result, mistake)`. A mistake is still a step, as it may change the state."""
        try:
            return await self._on_worker(getattr(self._object, method), *args, **kwargs), None
        except ActionError as mistake:
            return None, mistake

    async def _on_worker(self, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function as a tool. If it blocks, it runs in the object's one thread."""
        assert self._worker is not None
        return await run_tool(function, args, kwargs, self._state.config.tool_timeout, self._worker)

    async def _close(self) -> None:
        """Calls the object's `close` if it has one, and ends its thread."""
        if self._worker is None:
            return
        with closing(self._worker):
            try:
                if hasattr(self._object, "close"):
                    await self._on_worker(self._object.close)
            finally:
                self._worker = None

    def _refuse_race(self, place: Place) -> None:
        """Stops the run if this step and the last one are in parallel children of a gather."""
        # In a place, even indices are positions in a scope, and odd ones are a gather's children.
        pairs = enumerate(zip(place, self._last_place, strict=False))
        first_difference = next((index for index, (here, last) in pairs if here != last), 0)
        self._last_place = place
        if first_difference % 2:
            message = "Parallel children of team.gather cannot share an environment."
            raise self._state.replay.scheduler.user_error(message)
