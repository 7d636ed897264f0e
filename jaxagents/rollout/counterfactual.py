"""Replays an episode with one role's replies replaced, to see what that role added."""

import asyncio

from jaxagents.rollout.episode import run_episode
from jaxagents.rollout.replay import Branches, Finish
from jaxagents.rollout.rerun import Rerun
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


class _Without(Rerun):
    """The other roles keep their random keys, and their replies while their prompts stay."""

    def __init__(self, state: EpisodeState, role: str, silent: bool) -> None:
        tag, episode = (role, repr(sorted(state.branches))), state.episode
        others = (call for call in episode.calls if call.role != role)
        super().__init__(
            state, tag, others, episode.tools, lambda _, request: tag * (request.role == role)
        )
        self._silenced = role if silent else None

    def _ask(
        self, place: Place, branches: Branches, request: Request, finish: Finish
    ) -> Pending | asyncio.Task | Call:
        if request.role == self._silenced:
            return finish(Completion(reply=Reply("")))
        return super()._ask(place, branches, request, finish)
