"""Replays an episode with one role's replies replaced, to see what that role added."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace as changed
from typing import Any

from jaxagents.rollout.episode import run_episode
from jaxagents.rollout.replay import Branches, Finish, Replay, copy_of
from jaxagents.rollout.scheduler import Pending
from jaxagents.rollout.scope import EpisodeState
from jaxagents.types.engine import Completion, Request
from jaxagents.types.tree import Call, Place, Reply, Task


async def outcome_without(state: EpisodeState, task: Task, role: str, *, replace: str) -> None:
    """Notes, on the role's calls, the outcome of the replay. An outage excludes the episode."""
    replay = _Without(state, role, silent=replace == "noop")
    replayed = await run_episode(EpisodeState(state.config, replay, state.branches), task)
    episode = state.episode
    if replayed.status == "excluded":
        episode.status, episode.error = replayed.status, replayed.error
    # What a failure is worth is known only once the whole batch has been scored.
    outcome = None if replayed.status == "failed" else replayed.reward.outcome_of(role)
    episode.counterfactuals.update(dict.fromkeys(episode.calls_of(role), outcome))


class _Without(Replay):
    """The other roles keep their random keys, and their replies while their prompts stay."""

    def __init__(self, state: EpisodeState, role: str, silent: bool) -> None:
        original = state.replay
        super().__init__(
            original.scheduler,
            original.config,
            original.renderer,
            original.plan,
            original.key,
            original.tree_index,
        )
        self._role, self._silent = role, silent
        self.tag = (role, repr(sorted(state.branches)))
        self._calls = {original.places[call]: call for call in state.episode.calls}
        self._uses = {
            (use.place, use.name, use.arguments): use.result
            for use in state.episode.tools
            if use.pure and not use.error
        }

    def _ask(
        self, place: Place, branches: Branches, request: Request, finish: Finish
    ) -> Pending | asyncio.Task | Call:
        if request.role == self._role:
            if self._silent:
                return finish(Completion(reply=Reply("")))
            return self._sample(request, finish, place, branches, salt=self.tag)
        before = self._calls.get(place)
        if before and (before.role, before.inputs) == (request.role, request.inputs):
            return finish(Completion(list(before.reply.ids), reply=changed(before.reply)))
        return super()._ask(place, branches, request, finish)

    async def use(
        self,
        place: Place,
        parents: Sequence[Call],
        name: str,
        arguments: str,
        run: Callable[[], Awaitable[Any]],
    ) -> Any:
        if (place, name, arguments) in self._uses:
            return copy_of(self._uses[place, name, arguments])
        return await super().use(place, parents, name, arguments, run)
