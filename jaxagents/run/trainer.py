"""One training step: tasks -> trees -> credit -> loss table -> update -> published weights."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ml_collections import ConfigDict

from jaxagents.credit.rules import Credit
from jaxagents.learning.optimizer import TrainState, learning_rate
from jaxagents.model.decoder import Params
from jaxagents.rollout.growing import grow
from jaxagents.rollout.setting import FROZEN, POLICY, Setting
from jaxagents.run.health import refuse_outages
from jaxagents.run.method import Method, uses_frozen_weights
from jaxagents.run.metrics import rollout_metrics, update_metrics
from jaxagents.run.models import Model
from jaxagents.tree import Call, Task, Tree


@dataclass(frozen=True)
class StepResult:
    trees: list[Tree]
    credits: dict[Call, Credit]
    metrics: dict[str, float]


class Trainer:
    """Holds the weights. Between steps, the sampler has the latest of them."""

    def __init__(self, config: ConfigDict, model: Model, method: Method, setting: Setting) -> None:
        self._config, self._model, self._method, self._setting = config, model, method, setting
        self.sampler = model.sampler()
        self.learner = model.learner()
        self._anchor: Params | None = None
        self.state: TrainState

    def anchor_to(self, start: Params) -> None:
        """The run's starting policy is both the KL reference and what frozen roles run on."""
        if self._method.needs_anchor:
            self._anchor = self._model.frozen(start)
        if uses_frozen_weights(self._config):
            self.sampler.publish(FROZEN, start)

    def begin(self, params: Params) -> None:
        self.anchor_to(params)
        self.adopt(self.learner.init(params))

    def adopt(self, state: TrainState) -> None:
        self.state = state
        self.sampler.publish(POLICY, state.params)

    def step(self, step: int, tasks: Sequence[Task]) -> StepResult:
        config, seconds = self._config, dict[str, float]()
        with _timed(seconds, "rollout"):
            trees = grow(self._setting, self.sampler, self._method.seeds(step, tasks))
            refuse_outages(trees, config.rollout.max_excluded)
        sampled = {f"tokens/{name}": count for name, count in sorted(self.sampler.counts.items())}
        with _timed(seconds, "credit"):
            credits, targets = self._method.credit(step, trees)
        schedule = config.optimizer
        rate = learning_rate(
            step, schedule.learning_rate, schedule.warmup_steps, schedule.decay_steps
        )
        with _timed(seconds, "update"):
            self.sampler.withdraw(POLICY)
            state, report = self.learner.update(
                self.state,
                targets,
                rate,
                anchor=self._anchor,
                minibatches=config.learner.minibatches,
                epochs=config.learner.epochs,
            )
        self.adopt(state)
        metrics = {
            "step": step,
            **rollout_metrics(trees, credits),
            **update_metrics(report),
            "learning_rate": rate,
            **sampled,
            **seconds,
        }
        return StepResult(trees, credits, metrics)


@contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[f"time/{phase}"] = time.perf_counter() - start
