"""Runs the rollouts of the next steps while the learner updates."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxagents.assembly.models import Models
from jaxagents.distributed import hosts
from jaxagents.distributed.exchange import own_share
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.runner import Rollout, rolling_out
from jaxagents.rollout.scheduler import Idleness
from jaxagents.support.threads import Job
from jaxagents.training.state import TrainerState
from jaxagents.types.engine import Engine
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Tree


class Sampled(NamedTuple):
    """Holds all of a step's planned rollouts, and the trees and token counts of this host's."""

    rollouts: Sequence[Rollout]
    trees: list[Tree]
    counts: Counter[str]


def check_engine(engine: Engine | None, lag: int) -> None:
    """Refuses a user's engine that lacks what training calls."""
    if engine is not None and not isinstance(engine, Engine):
        raise UserError("An engine needs counts, submit, advance, reset, publish and withdraw.")
    if engine is not None and lag and not hasattr(engine, "fork"):
        raise UserError("With rollout.lag, an engine needs a `fork` method.")


class Pipeline:
    """Runs each step's rollout as a job. Step t samples from the weights of step t - 1 - lag.

    There are `lag + 1` lanes, each with a fork of the engine, and step t uses lane t modulo their
    number. A rollout so has one version of the weights and an empty cache to itself. Its batches
    depend neither on the clock nor on other steps, and a run repeats.

    Attributes:
        lag: The config's `rollout.lag`.
        idleness: Counts the time for which the sampler has waited, by its cause.
    """

    def __init__(self, models: Models, engine: Engine) -> None:
        self.lag, self.idleness = models.main.lag, Idleness()
        self._models = models
        self._lanes = [engine, *(engine.fork() for _ in range(self.lag))]  # type: ignore[attr-defined]
        self._versions: list[int | None] = [None] * len(self._lanes)
        self._jobs: dict[int, Job[Sampled]] = {}

    def start(
        self, state: TrainerState, step: int, config: RolloutConfig, rollouts: Sequence[Rollout]
    ) -> None:
        """Starts this host's share of a step's rollouts, in place of any that were under way."""
        self.cancel(step)
        engine = self._engine_of(state, step)
        config = replace(config, version=self._version_of(step))
        share = own_share(rollouts, hosts.of(self._models.main.sampler_mesh))

        async def sample() -> Sampled:
            trees = await rolling_out(config, engine, share, self.idleness, alone=not self.lag)
            return Sampled(rollouts, trees, Counter(engine.counts))

        self._jobs[step] = Job(sample())

    def has_started(self, step: int) -> bool:
        """Returns whether a step's rollout is under way, or waits to be collected."""
        return step in self._jobs

    def finish(self, step: int) -> Sampled:
        """Waits for a step's rollout, and returns it."""
        return self._jobs.pop(step).result()

    def cancel(self, *steps: int) -> None:
        """Cancels the rollouts of these steps, or of all."""
        for step in steps or list(self._jobs):
            if step in self._jobs:
                self._jobs.pop(step).cancel()

    def latest_engine(self, state: TrainerState) -> Engine:
        """Returns an idle engine that has the latest weights."""
        step = state.step + 1 + self.lag
        if job := self._jobs.get(step):
            job.result()
        return self._engine_of(state, step)

    def free_next_engine(self, state: TrainerState) -> None:
        """Frees the engine that sampled the step under way, to make room for its update."""
        self.cancel(state.step + 1)
        lane = (state.step + 1) % len(self._lanes)
        self._lanes[lane].withdraw(list(state.latest))
        self._versions[lane] = None
        self._models.main.backend.after_freeing()

    def mark_weights_stale(self, state: TrainerState) -> None:
        """Makes the latest engine get its weights again, after an evaluation has loaded others."""
        self._versions[(state.step + 1 + self.lag) % len(self._lanes)] = None

    def _version_of(self, step: int) -> int:
        return max(step - 1 - self.lag, 0)

    def _engine_of(self, state: TrainerState, step: int) -> Engine:
        lane, version = step % len(self._lanes), self._version_of(step)
        if self._versions[lane] != version:
            self._models.publish(self._lanes[lane], state.weights_after(version))
            self._versions[lane] = version
        return self._lanes[lane]
