"""Grows a scored tree of episodes for each task."""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field

from jaxagents.generation import Generator
from jaxagents.rollout.branching import Plan
from jaxagents.rollout.playing import play
from jaxagents.rollout.rendering import Renderer
from jaxagents.rollout.replay import Branches, Replay
from jaxagents.rollout.scheduler import Scheduler
from jaxagents.rollout.scope import EpisodeState
from jaxagents.rollout.setting import Setting
from jaxagents.threads import run_to_end
from jaxagents.tree import Episode, Task, Tree

Annotator = Callable[[EpisodeState, Task, str], Coroutine]
"""Writes `Episode.notes` for one role of a finished episode."""


@dataclass(frozen=True)
class Seed:
    """What one tree grows from."""

    task: Task
    key: tuple
    """Its random draws derive from this, and from nothing else about the batch."""
    plan: Plan = field(default_factory=Plan)
    annotator_of: Callable[[str], Annotator | None] = lambda role: None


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
    scheduler = Scheduler(generator, setting.overlap)

    def plant(family: int, seed: Seed) -> dict[Branches, Episode]:
        episodes: dict[Branches, Episode] = {}

        async def run(branches: Branches) -> None:
            state = EpisodeState(setting, replay, branches)
            episodes[branches] = episode = await play(state, seed.task)
            on_episode()
            trained = (call.role for call in episode.calls if call.trained)
            for role in dict.fromkeys(trained) if episode.status != "excluded" else ():
                if annotator := seed.annotator_of(role):
                    scheduler.start(annotator(state, seed.task, role))

        renderer = Renderer(setting.chat.vocabulary)
        replay = Replay(
            scheduler, renderer, seed.plan, seed.key, family, lambda b: scheduler.start(run(b))
        )
        scheduler.start(run(frozenset()))
        return episodes

    grown = [plant(family, seed) for family, seed in enumerate(seeds)]
    await scheduler.run()
    return [
        Tree(seed.task, [episodes[branches] for branches in sorted(episodes, key=sorted)])
        for seed, episodes in zip(seeds, grown, strict=True)
    ]
