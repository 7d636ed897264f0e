"""Rolls out a scored tree of episodes for each task. This is the way into the package."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from functools import cache

from jaxagents.rollout.branching import Plan
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.episode import run_episode
from jaxagents.rollout.replay import Branches, Origin, Replay
from jaxagents.rollout.scheduler import Idleness, Scheduler
from jaxagents.rollout.scope import EpisodeState
from jaxagents.support.secrets import masking_errors
from jaxagents.support.threads import Job
from jaxagents.text.rendering import Renderer
from jaxagents.types.engine import Engine
from jaxagents.types.tree import Episode, Task, Tree

Annotator = Callable[[EpisodeState, Task, str], Coroutine]
"""An annotator writes the grades or counterfactual outcomes of one role of a finished episode."""


@dataclass(frozen=True)
class Rollout:
    """A Rollout describes one tree to roll out.

    Attributes:
        task: The task, with its answers.
        key: The tree's seeds derive from this, and from nothing else about the batch.
        plan: Where the tree forks.
        annotators_of: Returns a role's annotators. They run for each trained role of an episode
            that has ended and is not excluded.
        then: Is called as each episode ends. It may start more work on the scheduler.
    """

    task: Task
    key: tuple
    plan: Plan = field(default_factory=Plan)
    annotators_of: Callable[[str], Sequence[Annotator]] = lambda role: ()
    then: Callable[[EpisodeState, Task], None] | None = None


def roll_out(
    config: RolloutConfig,
    engine: Engine,
    rollouts: Sequence[Rollout],
    on_episode: Callable[[], None] = lambda: None,
) -> list[Tree]:
    """Returns the tree of each rollout. It is `rolling_out` for callers that are not async."""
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
    """Runs the episodes of all the rollouts together, and returns their trees in the same order.

    The engine starts from an empty cache, so that a step repeats exactly. `idleness` and `alone`
    are as in `Scheduler`, and `on_episode` is called as each episode ends.
    """
    engine.reset()
    scheduler = Scheduler(engine, config.overlap, idleness, alone)
    with idleness.during("rollout"), masking_errors():
        trees = [
            _GrowingTree(config, scheduler, rollout, index, on_episode)
            for index, rollout in enumerate(rollouts)
        ]
        try:
            await scheduler.run()
        finally:  # After an error, some trees have not ended.
            await asyncio.gather(*(tree.close() for tree in trees))
    return [tree.finished() for tree in trees]


class _GrowingTree:
    """Starts the episodes of one tree on the scheduler, and collects them as they end.

    With `Plan.forks` it starts one episode, and the replay asks for the others at each fork. With
    `Plan.best_of` it starts the candidates of one turn after another, as in AT-GRPO. With
    `Plan.independent` it starts all at once. With `Plan.least_sure` it starts one episode, and the
    others when that one has ended.
    """

    def __init__(
        self,
        config: RolloutConfig,
        scheduler: Scheduler,
        rollout: Rollout,
        index: int,
        on_episode: Callable[[], None],
    ) -> None:
        self._rollout, self._on_episode = rollout, on_episode
        self._replay = Replay(
            scheduler, config, cache(Renderer), rollout.plan, rollout.key, index, self._start
        )
        self._episodes: dict[Branches, Episode] = {}
        self._running = 0
        self._turn = 0
        self._candidates: list[Branches] = []
        if rollout.plan.best_of:
            self._start_turn(0, after=frozenset())
        elif rollout.plan.independent:
            for number in range(rollout.plan.independent):
                self._start(frozenset({(0, number)}))
        else:
            self._start(frozenset())

    def finished(self) -> Tree:
        """Returns the tree, with its episodes in the order of their branches."""
        in_order = sorted(self._episodes, key=sorted)
        tree = Tree(self._rollout.task, [self._episodes[branches] for branches in in_order])
        if self._rollout.plan.least_sure:
            self._replay.least_sure.mark_first_branches(tree.calls)
        return tree

    async def close(self) -> None:
        """Frees what the tree still holds outside Python's memory."""
        await self._replay.close()

    def _start(self, branches: Branches) -> None:
        self._running += 1
        self._replay.scheduler.start(self._run(branches))

    async def _run(self, branches: Branches) -> None:
        """Runs one episode, and starts the work that had to wait for its end."""
        rollout = self._rollout
        state = EpisodeState(self._replay.config, self._replay, branches)
        episode = self._episodes[branches] = await run_episode(state, rollout.task)
        self._on_episode()
        if rollout.then:
            rollout.then(state, rollout.task)
        if self._candidates and all(candidate in self._episodes for candidate in self._candidates):
            self._follow_best_candidate()
        if rollout.plan.least_sure and not branches:
            self._fork_where_least_sure()
        if episode.status != "excluded":
            for role in dict.fromkeys(call.role for call in episode.calls if call.trained):
                for annotator in rollout.annotators_of(role):
                    self._replay.scheduler.start(annotator(state, rollout.task, role))
        self._running -= 1
        if not self._running:
            await self._replay.scheduler.outside(self.close())

    def _fork_where_least_sure(self) -> None:
        """Starts the other branches of each of the first episode's least sure calls."""
        replay = self._replay
        for fork, call in enumerate(replay.least_sure.calls):
            for branch in range(1, self._rollout.plan.least_sure[fork]):
                branches = frozenset({(fork, branch)})
                replay.origins[branches] = Origin(call.role, replay.places[call], call.parents)
                self._start(branches)

    def _start_turn(self, turn: int, after: Branches) -> None:
        """Starts an episode for each candidate of a turn. All take the branches `after` first."""
        self._turn = turn
        self._candidates = [after | {(turn, n + 1)} for n in range(self._rollout.plan.best_of)]
        for branches in self._candidates:
            self._start(branches)

    def _follow_best_candidate(self) -> None:
        """Starts the next turn of the best candidate that finished, if it has another turn."""
        replay = self._replay
        done = [c for c in self._candidates if self._episodes[c].status == "done"]
        self._candidates = []
        if not done:
            return
        best = max(done, key=self._reward_of_turn)
        calls = self._episodes[best].calls
        if later := [call for call in calls if replay.turn_of.get(call, 0) > self._turn]:
            call = min(later, key=replay.turn_of.__getitem__)
            self._start_turn(replay.turn_of[call], after=best)
            origin = Origin(call.role, replay.places[call], call.parents)
            replay.origins |= dict.fromkeys(self._candidates, origin)

    def _reward_of_turn(self, candidate: Branches) -> float:
        """Returns the outcome of the role whose turn it is, plus this turn's local rewards."""
        episode = self._episodes[candidate]
        calls = [call for call in episode.calls if self._replay.turn_of.get(call) == self._turn]
        local = sum(sum(episode.reward.local_to(call).values()) for call in calls)
        outcome = episode.reward.outcome_of(calls[0].role) if calls else episode.reward.outcome
        return local + outcome
