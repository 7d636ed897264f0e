"""The rollouts in flight. With a lag of k, step t samples from the weights of step t - 1 - k.

Each rollout in flight has a fork of the engine to itself, with that version and an empty cache. So
its batches depend neither on the clock nor on the other steps, and a run repeats.
"""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxagents.distributed import hosts
from jaxagents.models.decoder import Params
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.idleness import Idleness
from jaxagents.rollout.runner import Rollout, rolling_out
from jaxagents.support.threads import Job
from jaxagents.training.model import Models
from jaxagents.training.sharing import own_share
from jaxagents.types.engine import Engine
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Tree

Weights = Mapping[str, Params]
"""By name."""


class Sampled(NamedTuple):
    rollouts: Sequence[Rollout]
    trees: list[Tree]
    """This host's share."""
    counts: Counter[str]


class Pipeline:
    def __init__(self, models: Models, engine: Engine, lag: int) -> None:
        if lag and not hasattr(engine, "fork"):
            raise UserError("With rollout.lag, an engine needs a `fork` method.")
        self.lag, self.idleness = lag, Idleness()
        self.step = 0
        """The version of the latest weights."""
        self.older: deque[Weights] = deque(maxlen=lag)
        """The versions before that, oldest first. A checkpoint holds them too."""
        self._models, self._engines = models, [engine]
        self._latest: Weights = {}
        self._versions: list[int | None] = [None] * (lag + 1)
        self._jobs: dict[int, Job[Sampled]] = {}

    def begin(self, frozen: Weights, latest: Weights, older: Sequence[Weights]) -> None:
        engine = self._engines[0]
        if frozen:
            engine.publish(frozen)
        self.use(engine)
        self._latest = latest
        if self.lag:
            self.older.extend(older or [self._copy()] * self.lag)

    def use(self, engine: Engine) -> None:
        """Samples with another engine from now on."""
        self.cancel()
        self._engines = [engine, *(engine.fork() for _ in range(self.lag))]  # type: ignore[attr-defined]
        self._versions = [None] * len(self._engines)

    def before_update(self) -> None:
        """An update consumes the latest weights, which later steps may still sample from."""
        if self.lag:
            self.older.append(self._copy())

    def after_update(self, latest: Weights) -> None:
        self.cancel(self.step + 1)
        self.step, self._latest = self.step + 1, latest

    def start(self, step: int, config: RolloutConfig, rollouts: Sequence[Rollout]) -> None:
        self.cancel(step)
        engine = self._engine_of(step)
        config = replace(config, version=self._version_of(step))
        own = own_share(rollouts, hosts.of(self._models.main.sampler_mesh))

        async def sample() -> Sampled:
            trees = await rolling_out(config, engine, own, self.idleness, alone=not self.lag)
            return Sampled(rollouts, trees, Counter(engine.counts))

        self._jobs[step] = Job(sample())

    def has_started(self, step: int) -> bool:
        return step in self._jobs

    def finish(self, step: int) -> Sampled:
        return self._jobs.pop(step).result()

    def cancel(self, *steps: int) -> None:
        """By default, all."""
        for step in steps or list(self._jobs):
            if step in self._jobs:
                self._jobs.pop(step).cancel()

    def latest_engine(self) -> Engine:
        """An idle one, with the latest weights."""
        if job := self._jobs.get(step := self.step + 1 + self.lag):
            job.result()
        return self._engine_of(step)

    def withdraw(self) -> None:
        """Frees the memory of the engine that sampled the next step."""
        self.cancel(self.step + 1)
        lane = (self.step + 1) % len(self._engines)
        self._engines[lane].withdraw(list(self._latest))
        self._versions[lane] = None

    def forget(self) -> None:
        """For when another has published to the latest engine."""
        self._versions[(self.step + 1 + self.lag) % len(self._engines)] = None

    def _version_of(self, step: int) -> int:
        return max(step - 1 - self.lag, 0)

    def _engine_of(self, step: int) -> Engine:
        lane, version = step % len(self._engines), self._version_of(step)
        if self._versions[lane] != version:
            weights = [*self.older, self._latest][version - self.step - 1]
            self._models.publish(self._engines[lane], weights)
            self._versions[lane] = version
        return self._engines[lane]

    def _copy(self) -> Weights:
        return {name: self._models.of(name).frozen(params) for name, params in self._latest.items()}
