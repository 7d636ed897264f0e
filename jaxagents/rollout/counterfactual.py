"""Plays a finished episode again with one thing changed, to measure what a role added.

`outcome_without` replaces all of a role's replies, for counterfactual credit. `start_probes`
samples one of a role's calls anew several times, for `jaxagents.diagnose`.
"""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxagents.rollout.episode import run_episode
from jaxagents.rollout.replay import Branches, Finish, Replay, StartedCall, Use, copy_of
from jaxagents.rollout.scope import EpisodeState
from jaxagents.types.engine import Completion, Request
from jaxagents.types.tree import Call, Episode, Place, Reply, Task, ToolUse

CONTINUATIONS = 4
"""This is how many times a probe plays the episode on from each reply."""


class _Rerun(Replay):
    """Serves a new run of an episode some of the replies and tool results of its first run.

    Args:
        first_run: The finished episode.
        tag: Orders this rerun's requests among those of others, which may have the same seeds.
        calls: The calls to keep. Each is served as long as its prompt stays the same.
        uses: The tool uses to keep. Each pure one is served as long as its arguments stay the same.
        salt_of: Returns what to add to the seed of a call that is sampled anew. With nothing added,
            the call has the seed that it had before.
        is_silent: Says whether a call replies with empty text, and is never sampled.
    """

    def __init__(
        self,
        first_run: EpisodeState,
        tag: tuple[str, ...],
        calls: Iterable[Call],
        uses: Sequence[ToolUse],
        salt_of: Callable[[Place, Request], tuple],
        is_silent: Callable[[Place, str], bool] = lambda place, role: False,
    ) -> None:
        old = first_run.replay
        super().__init__(old.scheduler, old.config, old.renderer, old.plan, old.key, old.tree_index)
        self.tag = tag
        if old.plan.least_sure:  # Only the first run knows where the episode branched off.
            self.origins = old.origins
        self._salt_of, self._is_silent = salt_of, is_silent
        self._kept_calls = {old.places[call]: call for call in calls}
        self._kept_uses = {
            (use.place, use.name, use.arguments): (first_run.uses[use.place], use.result)
            for use in uses
            if use.pure and not use.error
        }
        self._kept_steps = {
            (use.place, use.arguments, first_run.uses[use.place].lineage): use.result
            for use in uses
            if not (use.pure or use.error)
        }

    def start_call(
        self, place: Place, branches: Branches, request: Request, finish: Finish, salt: tuple = ()
    ) -> StartedCall:
        """Repeats the kept call at this place if its inputs are the same, and else samples."""
        if self._is_silent(place, request.role):
            return finish(Completion(reply=Reply("")))
        kept = self._kept_calls.get(place)
        if kept and (kept.role, kept.inputs) == (request.role, request.inputs):
            return finish(Completion(list(kept.reply.ids), reply=replace(kept.reply)))
        return super().start_call(place, branches, request, finish, self._salt_of(place, request))

    def forks_before(self, episode_branches: Branches, parents: Sequence[Call]) -> Branches:
        """Returns no branches, as no other episode shares a rerun's environments."""
        return frozenset()

    async def play(self, branches: Branches, task: Task) -> EpisodeState:
        """Runs the episode again, and returns it once it has been scored."""
        state = EpisodeState(self.config, self, branches)
        try:
            await run_episode(state, task)
        finally:
            await self.close()
        return state

    async def use(
        self, episode_branches: Branches, place: Place, parents: Sequence[Call], use: Use
    ) -> Any:
        """Returns a copy of the kept result of this use if there is one, and else runs the tool."""
        if use.in_a_rerun == "refuse":
            raise self.scheduler.user_error(
                f"{use.name} may change a server that all episodes share. A counterfactual or a "
                "diagnosis would do that again. Give team.mcp its `state`, if it is not shared."
            )
        if use.in_a_rerun == "keep" and (place, use.arguments, use.lineage) in self._kept_steps:
            version = await super().use(episode_branches, place, parents, use)
            version.result = self._kept_steps[place, use.arguments, use.lineage]
            return version
        if (place, use.name, use.arguments) not in self._kept_uses:
            return await super().use(episode_branches, place, parents, use)
        first_use, result = self._kept_uses[place, use.name, use.arguments]
        self.refuse_missed_state(first_use, use)
        return copy_of(result)


async def outcome_without(
    state: EpisodeState, task: Task, role: str, *, replace: str, per: str = "episode"
) -> None:
    """Reruns an episode with a role's replies replaced, and fills `Episode.counterfactuals`.

    With `replace="noop"` the role says nothing, and with "sample" it is sampled with other seeds.
    The other roles keep their seeds, and their replies too while their prompts stay the same. With
    `per="scope"` each of the role's sub-agents is replaced alone, in a rerun of its own. An outage
    in a rerun excludes the episode.
    """
    if per == "episode":
        await _rerun_without(state, task, role, None, replace)
        return
    for calls in state.episode.trajectories_of(role):
        state.replay.scheduler.start(_rerun_without(state, task, role, calls[0].scope, replace))


async def _rerun_without(
    state: EpisodeState, task: Task, role: str, scope: Place | None, stand_in: str
) -> None:
    """Replaces a role's calls in one scope, or in all, and gives those calls the new outcome."""
    episode = state.episode
    tag = (role, repr(sorted(state.branches)), *([] if scope is None else [repr(scope)]))

    def is_replaced(place: Place, its_role: str) -> bool:
        return its_role == role and scope in (None, place[:-1])

    def salt_of(place: Place, request: Request) -> tuple:
        return tag if is_replaced(place, request.role) else ()

    def is_silent(place: Place, its_role: str) -> bool:
        return stand_in == "noop" and is_replaced(place, its_role)

    replaced = [call for call in episode.calls if is_replaced(call.place, call.role)]
    others = [call for call in episode.calls if not is_replaced(call.place, call.role)]
    rerun = _Rerun(state, tag, others, episode.tools, salt_of, is_silent)
    changed = (await rerun.play(state.branches, task)).episode
    if changed.status == "excluded":
        episode.status, episode.error = changed.status, changed.error
    # What a failure is worth is known only once the whole batch has been scored.
    outcome = None if changed.status == "failed" else changed.reward.outcome_of(role)
    episode.counterfactuals.update(dict.fromkeys(replaced, outcome))


@dataclass(frozen=True)
class Probe:
    """Holds how an episode ends when one call of a role, drawn at random, gets other replies.

    Attributes:
        calls: How many calls the role made in the episode.
        episodes: [replies, CONTINUATIONS] The episodes that went on from each reply. Those in one
            column share their seeds.
        replies: [replies] The ids of each reply, or its text if it came from an endpoint.
    """

    calls: int
    episodes: list[list[Episode]]
    replies: list[tuple[int, ...] | str]


def start_probes(probes: dict[str, Probe], replies: int, state: EpisodeState, task: Task) -> None:
    """Starts a probe of each role of a finished episode. The rollout then fills in `probes`."""
    for role in dict.fromkeys(call.role for call in state.episode.calls):
        calls = state.episode.calls_of(role)
        place = state.replay.places[random.Random(repr((state.replay.key, role))).choice(calls)]
        placeholders = [[state.episode] * CONTINUATIONS for _ in range(replies)]
        probes[role] = Probe(len(calls), placeholders, [""] * replies)
        for reply in range(replies):
            state.replay.scheduler.start(_play(probes[role], state, task, place, reply, 0))


async def _play(
    probe: Probe, state: EpisodeState, task: Task, place: Place, reply: int, continuation: int
) -> None:
    """Reruns the episode from the call at `place`, and fills one cell of `probe.episodes`.

    The first continuation samples the reply. It then starts the others, as reruns of itself.
    """

    def salt_of(call_place: Place, request: Request) -> tuple:
        return ("reply", reply) if call_place == place else ("continuation", place, continuation)

    probed = _call_at(state, place)
    resampled = {probed}  # The probed call, and all that depend on it.
    for call in state.episode.calls:
        if resampled.intersection(call.parents):
            resampled.add(call)
    if continuation > 0:
        resampled.remove(probed)
    calls = [call for call in state.episode.calls if call not in resampled]
    uses = [use for use in state.episode.tools if probed and use.place < probed.place]
    rerun = _Rerun(state, (repr((place, reply, continuation)),), calls, uses, salt_of)
    new_state = await rerun.play(state.branches, task)
    probe.episodes[reply][continuation] = new_state.episode
    if continuation == 0:
        if sampled := _call_at(new_state, place):
            probe.replies[reply] = sampled.reply.ids or sampled.reply.text
        for later in range(1, CONTINUATIONS):
            rerun.scheduler.start(_play(probe, new_state, task, place, reply, later))


def _call_at(state: EpisodeState, place: Place) -> Call | None:
    return next((call for call in state.episode.calls if state.replay.places[call] == place), None)
