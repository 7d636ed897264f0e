"""Grows a scored tree of episodes for each task."""

import math
from collections.abc import Callable, Sequence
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
from jaxagents.tree import Episode, Reward, Task, Tree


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
    CURRENT.set(Scope())
    try:
        episode.result = await setting.team(Team(state), task.without_gold())
    except ActionError as error:
        episode.status, episode.error = "failed", f"{type(error).__name__}: {error}"
        episode.reward = Reward(setting.failure_reward)
    except ToolOutage:
        pass  # Already in `state.outages`, which also holds those that the team caught.
    finally:
        for close in state.closers:
            with suppress(ActionError, ToolOutage):
                await close()
    episode.calls.sort(key=lambda call: call.place)
    episode.tools.sort(key=lambda use: use.place)
    if state.outages:
        episode.status, episode.error = "excluded", min(state.outages)
    elif episode.status == "done" and setting.reward:
        try:
            reward = await run_tool(setting.reward, (episode, task), {}, setting.tool_timeout)
            episode.reward = _checked(reward)
        except ActionError as error:
            episode.status, episode.error = "failed", f"{type(error).__name__}: {error}"
            episode.reward = Reward(setting.failure_reward)
        except ToolOutage as error:
            episode.status, episode.error = "excluded", str(error)
    return episode


def _checked(reward: object) -> Reward:
    if isinstance(reward, Real | np.bool_):
        reward = Reward(float(reward))
    if not isinstance(reward, Reward):
        raise UserError(f"A reward must be a number or a Reward, not {reward!r}.")
    local = [value for named in reward.local.values() for value in named.values()]
    if not all(map(math.isfinite, [reward.outcome, *reward.parts.values(), *local])):
        raise ToolOutage(f"The reward is not finite: {reward.outcome}, {dict(reward.parts)}")
    parts = {name: float(value) for name, value in reward.parts.items()}
    return replace(reward, outcome=float(reward.outcome), parts=parts)
