"""Gives one call of each role other replies, and plays the episode on from each several times."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

from jaxagents.rollout.episode import run_episode
from jaxagents.rollout.rerun import Rerun
from jaxagents.rollout.scope import EpisodeState
from jaxagents.types.engine import Request
from jaxagents.types.tree import Call, Episode, Place, Task

CONTINUATIONS = 4


@dataclass(frozen=True)
class Probe:
    calls: int
    """How many the role made. One of them was drawn."""
    episodes: list[list[Episode]]
    """For each reply, its continuations. Those with one index share their random keys."""
    replies: list[tuple[int, ...] | str]


def start_probes(probes: dict[str, Probe], replies: int, state: EpisodeState, task: Task) -> None:
    """`probes` is whole once the rollout has ended."""
    for role in dict.fromkeys(call.role for call in state.episode.calls):
        own = state.episode.calls_of(role)
        place = state.replay.places[random.Random(repr((state.replay.key, role))).choice(own)]
        unplayed = [[state.episode] * CONTINUATIONS for _ in range(replies)]
        probes[role] = probe = Probe(len(own), unplayed, [""] * replies)
        for reply in range(replies):
            state.replay.scheduler.start(_play(probe, state, task, place, reply, 0))


async def _play(
    probe: Probe, state: EpisodeState, task: Task, place: Place, reply: int, continuation: int
) -> None:
    """The first continuation samples the reply, and starts the others from its own episode."""

    def salt(at: Place, request: Request) -> tuple:
        return ("reply", reply) if at == place else ("continuation", place, continuation)

    probed, episode = _call_at(state, place), state.episode
    fresh = {*_after(probed, episode), *[probed] * (continuation == 0)}
    rerun = Rerun(
        state,
        (repr((place, reply, continuation)),),
        (call for call in episode.calls if call not in fresh),
        (use for use in episode.tools if probed and use.place < probed.place),
        salt,
    )
    own = EpisodeState(state.config, rerun, state.branches)
    probe.episodes[reply][continuation] = await run_episode(own, task)
    if continuation == 0:
        if sampled := _call_at(own, place):
            probe.replies[reply] = sampled.reply.ids or sampled.reply.text
        for later in range(1, CONTINUATIONS):
            rerun.scheduler.start(_play(probe, own, task, place, reply, later))


def _call_at(state: EpisodeState, place: Place) -> Call | None:
    return next((call for call in state.episode.calls if state.replay.places[call] == place), None)


def _after(probed: Call | None, episode: Episode) -> Iterator[Call]:
    reached = {probed}
    for call in episode.calls:
        if reached.intersection(call.parents):
            reached.add(call)
            yield call
