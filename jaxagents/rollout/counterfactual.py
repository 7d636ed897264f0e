"""Replays an episode with one role's replies replaced, to see what that role added."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace as changed
from typing import Any

from jaxagents.generation import Completion
from jaxagents.rollout.playing import play
from jaxagents.rollout.replay import Branches, Finish, Question, Replay, copy_of
from jaxagents.rollout.scheduler import Pending
from jaxagents.rollout.scope import EpisodeState
from jaxagents.tree import Call, Place, Reply, Task


async def outcome_without(state: EpisodeState, task: Task, role: str, *, replace: str) -> None:
    """Notes, on the role's calls, the outcome of the replay. An outage excludes the episode."""
    replay = _Without(state, role, silent=replace == "noop")
    replayed = await play(EpisodeState(state.setting, replay, state.branches), task)
    episode = state.episode
    if replayed.status == "excluded":
        episode.status, episode.error = replayed.status, replayed.error
    episode.notes |= dict.fromkeys(episode.calls_of(role), replayed.reward.outcome)


class _Without(Replay):
    """The other roles keep their random keys, and their replies while their prompts stay."""

    def __init__(self, state: EpisodeState, role: str, silent: bool) -> None:
        original = state.replay
        super().__init__(
            original.scheduler, original.renderer, original.plan, original.key, original.family
        )
        self._role, self._silent = role, silent
        self.tag = (role, repr(sorted(state.branches)))
        self._calls = {call.place: call for call in state.episode.calls}
        self._uses = {
            (use.place, use.name, use.arguments): use.result
            for use in state.episode.tools
            if use.pure and not use.error
        }

    def _ask(
        self, place: Place, branches: Branches, question: Question, finish: Finish
    ) -> Pending | asyncio.Task | Call:
        if question.role == self._role:
            if self._silent:
                return finish(Reply(""), Completion())
            return self._sample(question, finish, place, branches, salt=self.tag)
        before = self._calls.get(place)
        if before and (before.role, before.inputs) == (question.role, question.inputs):
            return finish(changed(before.reply), Completion(list(before.reply.ids)))
        return super()._ask(place, branches, question, finish)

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
