"""Grows a scored tree of episodes for each task."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Real

import numpy as np

from jaxagents.errors import ActionError, UserError
from jaxagents.generation import Generator
from jaxagents.rollout.branching import Plan
from jaxagents.rollout.replay import Branches, Replay
from jaxagents.rollout.scheduler import Scheduler
from jaxagents.rollout.scope import CURRENT, EpisodeState, Scope
from jaxagents.rollout.setting import Setting
from jaxagents.rollout.team import Team
from jaxagents.rollout.tools import ToolOutage, run_tool
from jaxagents.threads import run_to_end
from jaxagents.tree import Call, Episode, Reward, Task, Tree

_RESERVED = (
    *("score", "pass", "calls", "tokens", "gain", "failed", "excluded"),
    *("step", "dataset", "metric", "corpus", "n", "tasks", "samples"),
)


@dataclass(frozen=True)
class Seed:
    """What one tree grows from."""

    task: Task
    key: tuple
    """Its random draws derive from this, and from nothing else about the batch."""
    plan: Plan = field(default_factory=Plan)


def grow(
    setting: Setting,
    generator: Generator,
    seeds: Sequence[Seed],
    on_episode: Callable[[], None] = lambda: None,
) -> list[Tree]:
    """Runs all the episodes together. It starts from an empty cache, so a step repeats exactly."""
    generator.reset()
    return run_to_end(_grow(setting, generator, seeds, on_episode))


async def _grow(
    setting: Setting, generator: Generator, seeds: Sequence[Seed], on_episode: Callable[[], None]
) -> list[Tree]:
    scheduler = Scheduler(generator)

    def plant(family: int, seed: Seed) -> dict[Branches, Episode]:
        episodes: dict[Branches, Episode] = {}

        async def run(branches: Branches) -> None:
            episodes[branches] = await _play(EpisodeState(setting, replay, branches), seed.task)
            on_episode()

        replay = Replay(scheduler, seed.plan, seed.key, family, lambda b: scheduler.start(run(b)))
        scheduler.start(run(frozenset()))
        return episodes

    grown = [plant(family, seed) for family, seed in enumerate(seeds)]
    await scheduler.run()
    return [
        Tree(seed.task, [episodes[branches] for branches in sorted(episodes, key=sorted)])
        for seed, episodes in zip(seeds, grown, strict=True)
    ]


async def _play(state: EpisodeState, task: Task) -> Episode:
    setting, episode = state.setting, state.episode
    try:
        await _run_team(state, task)
        if setting.reward and not state.outages:
            reward = await run_tool(setting.reward, (episode, task), {}, setting.tool_timeout)
            episode.reward = _checked(reward)
    except ActionError as error:
        episode.status, episode.error = "failed", f"{type(error).__name__}: {error}"
        episode.reward = Reward(setting.failure_reward)
    except ToolOutage as error:
        state.outages.append(str(error))
    if state.outages:  # These include any that the team caught.
        episode.status, episode.error = "excluded", min(state.outages)
    return episode


async def _run_team(state: EpisodeState, task: Task) -> None:
    episode = state.episode
    CURRENT.set(Scope())
    try:
        episode.result = await state.setting.team(Team(state), task.without_gold())
    finally:
        for close in state.closers:
            with suppress(ActionError, ToolOutage):
                await close()
        episode.calls.sort(key=lambda call: call.place)
        episode.tools.sort(key=lambda use: use.place)


def _checked(reward: object) -> Reward:
    if isinstance(reward, Real | np.bool_):
        reward = Reward(float(reward))
    if not isinstance(reward, Reward):
        raise UserError(f"A reward must be a number or a Reward, not {reward!r}.")
    local = reward.local.items()
    if not all(isinstance(key, Call | str) and isinstance(named, Mapping) for key, named in local):
        raise UserError('Reward.local maps a Call or a role to named values: {"judge": {"x": 1}}.')
    if taken := [name for name in reward.parts if name in _RESERVED or name.endswith("_se")]:
        raise UserError(f"Evaluations use the name {taken[0]!r}. Give that reward part another.")
    values = [reward.outcome, *reward.parts.values()]
    values += [value for _, named in local for value in named.values()]
    if not all(isinstance(value, Real | np.bool_) for value in values):
        raise UserError(f"A reward's outcome, parts and local values must be numbers: {values}")
    if not all(map(math.isfinite, values)):
        raise ToolOutage(f"The reward is not finite: {reward.outcome}, {dict(reward.parts)}")
    parts = {name: float(value) for name, value in reward.parts.items()}
    return replace(reward, outcome=float(reward.outcome), parts=parts)
