"""Runs a finished episode again, and serves it some of the replies and tool results that it had."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from jaxagents.rollout.replay import Branches, Finish, Replay, Use, copy_of
from jaxagents.rollout.scheduler import Pending
from jaxagents.rollout.scope import EpisodeState
from jaxagents.types.engine import Completion, Request
from jaxagents.types.tree import Call, Place, ToolUse


class Rerun(Replay):
    """A kept call is served while its prompt stays. Any other has its random key, with `salt`."""

    def __init__(
        self,
        state: EpisodeState,
        tag: tuple[str, ...],
        calls: Iterable[Call],
        uses: Iterable[ToolUse],
        salt: Callable[[Place, Request], tuple],
    ) -> None:
        was = state.replay
        super().__init__(was.scheduler, was.config, was.renderer, was.plan, was.key, was.tree_index)
        self.tag, self._salt = tag, salt
        self._calls = {was.places[call]: call for call in calls}
        self._uses = {
            (use.place, use.name, use.arguments): (state.uses[use.place], use.result)
            for use in uses
            if use.pure and not use.error
        }

    def _ask(
        self, place: Place, branches: Branches, request: Request, finish: Finish
    ) -> Pending | asyncio.Task | Call:
        before = self._calls.get(place)
        if before and (before.role, before.inputs) == (request.role, request.inputs):
            return finish(Completion(list(before.reply.ids), reply=replace(before.reply)))
        return self._sample(request, finish, place, branches, self._salt(place, request))

    async def use(self, place: Place, parents: Sequence[Call], use: Use) -> Any:
        if (place, use.name, use.arguments) not in self._uses:
            return await super().use(place, parents, use)
        ran, result = self._uses[place, use.name, use.arguments]
        self._refuse_missed_state(ran, use)
        return copy_of(result)
