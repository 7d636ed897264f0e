"""A stateful environment, rebuilt for each branch that takes a step of its own."""

import copy
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from jaxagents.errors import ActionError, UserError
from jaxagents.rollout.scope import EpisodeState
from jaxagents.rollout.tools import describe, name_of, run_tool
from jaxagents.tree import Place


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

    def __init__(self, state: EpisodeState, factory: Callable[[], Any]) -> None:
        self._state, self._factory = state, factory
        self._object: Any = None
        self._behind: list[tuple[str, tuple, dict]] = []
        self._last_place: Place = ()

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        if method.startswith("_"):
            raise AttributeError(method)
        return partial(self._step, method)

    async def _step(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        scope, place = self._state.next_place()
        self._refuse_race(place)
        stepped_here = False

        async def take_step() -> _Stepped:
            nonlocal stepped_here
            stepped_here = True
            await self._catch_up()
            try:
                result, mistake = await self._run(method, args, kwargs), None
            except ActionError as error:  # The team may go on, and the state may have changed.
                result, mistake = None, error
            restores = hasattr(self._object, "snapshot") and hasattr(self._object, "restore")
            snapshot = [await self._run("snapshot", (), {})] if restores else []
            return _Stepped(result, mistake, snapshot)

        def unwrap(stepped: _Stepped) -> Any:
            if not stepped_here and stepped.snapshot:
                self._behind = [("restore", tuple(stepped.snapshot), {})]
            elif not stepped_here:
                self._behind.append((method, *copy.deepcopy((args, kwargs))))
            if stepped.mistake:
                raise stepped.mistake
            return stepped.result

        name = f"{name_of(self._factory)}.{method}"
        return await self._state.use(
            scope, place, name, describe([args, kwargs]), take_step, unwrap
        )

    async def _catch_up(self) -> None:
        if self._object is None:
            self._object = await run_tool(self._factory, (), {}, self._state.setting.tool_timeout)
            if hasattr(self._object, "close"):
                self._state.closers.append(partial(self._run, "close", (), {}))
        while self._behind:
            with suppress(ActionError):  # The team has had this error already.
                await self._run(*self._behind.pop(0))

    async def _run(self, method: str, args: tuple, kwargs: dict) -> Any:
        timeout = self._state.setting.tool_timeout
        return await run_tool(getattr(self._object, method), args, kwargs, timeout)

    def _refuse_race(self, place: Place) -> None:
        # A place alternates positions in a scope with children of a gather.
        pairs = enumerate(zip(place, self._last_place, strict=False))
        parting = next((index for index, (here, last) in pairs if here != last), 0)
        self._last_place = place
        if parting % 2:
            message = "Parallel children of team.gather cannot share an environment."
            raise self._state.replay.scheduler.crash(UserError(message))
