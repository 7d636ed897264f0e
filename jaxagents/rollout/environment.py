"""A stateful environment, rebuilt for each branch that takes a step of its own."""

import copy
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from jaxagents.rollout.credentials import secret_arguments
from jaxagents.rollout.scope import EpisodeState
from jaxagents.rollout.tools import describe, name_of, run_tool
from jaxagents.support.threads import Worker
from jaxagents.types.errors import ActionError, UserError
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
    by repeating the steps that it was served.
    """

    def __init__(self, state: EpisodeState, factory: partial, task: Task) -> None:
        self._state, self._factory = state, factory
        self._secrets_among = partial(secret_arguments, task=task, episode=state.episode)
        self._object: Any = None
        self._worker: Worker | None = None
        self._behind: list[tuple[str, tuple, dict, _Stepped | None]] = []
        self._last_place: Place = ()

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        if method.startswith("_"):
            raise AttributeError(method)
        return partial(self._step, method)

    async def _step(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        scope, place = self._state.next_place(shared=False)
        self._refuse_race(place)
        stepped_here = False

        async def take_step() -> _Stepped:
            nonlocal stepped_here
            stepped_here = True
            await self._catch_up()
            result, mistake = await self._attempt(method, args, kwargs)
            restores = hasattr(self._object, "snapshot") and hasattr(self._object, "restore")
            snapshot = [await self._run("snapshot", (), {})] if restores else []
            return _Stepped(result, mistake, snapshot)

        def unwrap(stepped: _Stepped) -> Any:
            if not stepped_here and stepped.snapshot:
                self._behind = [("restore", tuple(stepped.snapshot), {}, None)]
            elif not stepped_here:
                self._behind.append(copy.deepcopy((method, args, kwargs, stepped)))
            if stepped.mistake:
                raise stepped.mistake
            return stepped.result

        name = f"{name_of(self._factory)}.{method}"
        factory = self._factory
        secrets = self._secrets_among(factory.func, factory.args, factory.keywords)
        secrets += self._secrets_among(getattr(factory.func, method, None), (None, *args), kwargs)
        return await self._state.use(
            scope, place, name, describe([args, kwargs]), take_step, unwrap, secrets
        )

    async def _catch_up(self) -> None:
        if self._worker is None:
            self._worker = Worker()
            self._state.closers.append(self._close)
        if self._object is None:
            self._object = await self._on_worker(self._factory, (), {})
        while self._behind:
            method, args, kwargs, served = self._behind.pop(0)
            result, _ = await self._attempt(method, args, kwargs)
            if served and describe(result) != describe(served.result):
                message = (
                    f"{name_of(self._factory)}.{method} gave another result when it was repeated "
                    "for a fork. Seed the environment from the task, or give it `snapshot` and "
                    "`restore`."
                )
                raise self._state.replay.scheduler.crash(UserError(message))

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
        assert self._worker is not None
        with closing(self._worker):
            if hasattr(self._object, "close"):
                await self._run("close", (), {})

    def _refuse_race(self, place: Place) -> None:
        # A place alternates positions in a scope with children of a gather.
        pairs = enumerate(zip(place, self._last_place, strict=False))
        parting = next((index for index, (here, last) in pairs if here != last), 0)
        self._last_place = place
        if parting % 2:
            message = "Parallel children of team.gather cannot share an environment."
            raise self._state.replay.scheduler.crash(UserError(message))
