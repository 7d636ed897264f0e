"""Rolls out a scored tree of episodes for each task."""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from functools import cache

from jaxagents.rollout.branching import Plan
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.episode import run_episode
from jaxagents.rollout.idleness import Idleness
from jaxagents.rollout.replay import Branches, Replay
from jaxagents.rollout.scheduler import Scheduler
from jaxagents.rollout.scope import EpisodeState
from jaxagents.rollout.turnwise import next_candidates
from jaxagents.support.secrets import masking_errors
from jaxagents.support.threads import Job
from jaxagents.text.rendering import Renderer
from jaxagents.types.engine import Engine
from jaxagents.types.tree import Episode, Task, Tree

Annotator = Callable[[EpisodeState, Task, str], Coroutine]
"""Writes the grades or counterfactual outcomes of one role of a finished episode."""


@dataclass(frozen=True)
class Rollout:
    """One tree to roll out."""

    task: Task
    key: tuple
    """Its random draws derive from this, and from nothing else about the batch."""
    plan: Plan = field(default_factory=Plan)
    annotators_of: Callable[[str], Sequence[Annotator]] = lambda role: ()
    then: Callable[[EpisodeState, Task], None] | None = None
    """Called as each episode ends. It may start more work on the scheduler."""


def roll_out(
    config: RolloutConfig,
    engine: Engine,
    rollouts: Sequence[Rollout],
    on_episode: Callable[[], None] = lambda: None,
) -> list[Tree]:
    return Job(rolling_out(config, engine, rollouts, Idleness(), on_episode=on_episode)).result()


async def rolling_out(
    config: RolloutConfig,
    engine: Engine,
    rollouts: Sequence[Rollout],
    idleness: Idleness,
    *,
    alone: bool = True,
    on_episode: Callable[[], None] = lambda: None,
) -> list[Tree]:
    """Runs all the episodes together. It starts from an empty cache, so a step repeats exactly."""
    engine.reset()
    scheduler = Scheduler(engine, config.overlap, idleness, alone)

    def start_tree(tree_index: int, rollout: Rollout) -> dict[Branches, Episode]:
        episodes: dict[Branches, Episode] = {}
        candidates: list[Branches] = []

        def start_turn() -> None:
            candidates[:] = next_candidates(replay, {one: episodes[one] for one in candidates})
            for branches in candidates:
                scheduler.start(run(branches))

        async def run(branches: Branches) -> None:
            state = EpisodeState(config, replay, branches)
            episodes[branches] = episode = await run_episode(state, rollout.task)
            on_episode()
            if rollout.then:
                rollout.then(state, rollout.task)
            if candidates and all(one in episodes for one in candidates):
                start_turn()
            trained = (call.role for call in episode.calls if call.trained)
            for role in dict.fromkeys(trained) if episode.status != "excluded" else ():
                for annotator in rollout.annotators_of(role):
                    scheduler.start(annotator(state, rollout.task, role))

        replay = Replay(
            scheduler,
            config,
            cache(Renderer),
            rollout.plan,
            rollout.key,
            tree_index,
            lambda b: scheduler.start(run(b)),
        )
        start_turn() if rollout.plan.best_of else scheduler.start(run(frozenset()))
        return episodes

    with idleness.during("rollout"), masking_errors():
        started = [start_tree(tree_index, rollout) for tree_index, rollout in enumerate(rollouts)]
        await scheduler.run()
    return [
        Tree(rollout.task, [episodes[branches] for branches in sorted(episodes, key=sorted)])
        for rollout, episodes in zip(rollouts, started, strict=True)
    ]
