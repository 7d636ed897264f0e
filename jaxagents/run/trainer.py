"""One training step: tasks -> trees -> credit -> loss table -> update -> published weights."""

import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxagents.credit.rules import Credit, Models
from jaxagents.credit.table import Target, value_table
from jaxagents.learning.learner import Report, Scorer
from jaxagents.learning.optimizer import TrainState, learning_rate
from jaxagents.model.decoder import Params
from jaxagents.model.lora import overlay
from jaxagents.rollout.growing import grow
from jaxagents.rollout.setting import FROZEN, Setting
from jaxagents.run.checkpoints import CRITIC
from jaxagents.run.health import refuse_outages
from jaxagents.run.method import Method
from jaxagents.run.metrics import critic_metrics, rollout_metrics, update_metrics
from jaxagents.run.models import Model
from jaxagents.run.roles import samples_from_start, trained_weights
from jaxagents.tree import Call, Task, Tree

Restore = Callable[[str, TrainState], TrainState]
"""Reads the state of a name, given its layout."""


@dataclass(frozen=True)
class StepResult:
    trees: list[Tree]
    credits: dict[Call, Credit]
    metrics: dict[str, float]


class Trainer:
    """Holds the weights. Between steps, the sampler has the latest of them."""

    def __init__(self, config: ConfigDict, model: Model, method: Method, setting: Setting) -> None:
        self._config, self._model, self._method, self._setting = config, model, method, setting
        self.sampler, self.learner = model.sampler(), model.learner()
        self._critic = model.learner(critic=True) if CRITIC in method.needs else None
        self._policies = trained_weights(config)
        self.states: dict[str, TrainState] = {}
        """The shared policy, each role's own adapter, and the critic, where the run has them."""
        self._base: Params | None = None
        self._fixed: dict[str, Scorer] = {}

    def begin(
        self, start: Params, teacher: Scorer | None = None, restore: Restore | None = None
    ) -> None:
        """Consumes `start`, which is the KL reference and what frozen roles and adapters run on."""
        model = self._model
        if samples_from_start(self._config):
            self.sampler.publish(FROZEN, start)
        self._base = start if model.lora else None
        if "start" in self._method.needs:
            self._fixed["start"] = self.learner.scorer(self._base or model.frozen(start))
        if teacher:
            self._fixed["teacher"] = teacher
        learners = dict.fromkeys(self._policies, self.learner)
        learners |= {CRITIC: self._critic} if self._critic else {}
        if restore:
            del start
            self.states = {
                name: restore(name, learner.programs.state_layout)
                for name, learner in learners.items()
            }
        else:
            for name, learner in learners.items():
                key = jax.random.fold_in(
                    jax.random.key(self._config.seed), zlib.crc32(name.encode())
                )
                own = model.lora or name == CRITIC
                self.states[name] = learner.init(
                    learner.programs.start(start, key) if own else start
                )
        self.publish()

    def publish(self) -> None:
        for name in self._policies:
            self.sampler.publish(name, self.states[name].params, FROZEN if self._base else None)

    def step(self, step: int, tasks: Sequence[Task]) -> StepResult:
        config, seconds = self._config, dict[str, float]()
        with _timed(seconds, "rollout"):
            trees = grow(self._setting, self.sampler, self._method.seeds(step, tasks))
            refuse_outages(trees, config.rollout.max_excluded)
        sampled = {f"tokens/{name}": count for name, count in sorted(self.sampler.counts.items())}
        self.sampler.withdraw(self._policies)
        with _timed(seconds, "credit"):
            credits, targets = self._method.credit(step, trees, self._models())
        schedule = config.optimizer
        rate = partial(
            learning_rate,
            step,
            warmup_steps=schedule.warmup_steps,
            decay_steps=schedule.decay_steps,
        )
        with _timed(seconds, "update"):
            reports = [
                self._update(
                    name,
                    [t for t in targets if t.call.weights == name],
                    rate(schedule.learning_rate),
                )
                for name in self._policies
            ]
            of_critic = {}
            if self._critic:
                fitted = self._update(
                    CRITIC, value_table(trees, credits), rate(config.critic.learning_rate)
                )
                of_critic = critic_metrics(credits, fitted)
        self.publish()
        metrics = {
            "step": step,
            **rollout_metrics(trees, credits),
            **update_metrics(Report.of_all(reports)),
            **of_critic,
            "learning_rate": rate(schedule.learning_rate),
            **sampled,
            **seconds,
        }
        return StepResult(trees, credits, metrics)

    def _update(self, name: str, targets: Sequence[Target], rate: float) -> Report:
        config = self._config
        learner = self._critic if name == CRITIC and self._critic else self.learner
        self.states[name], report = learner.update(
            self.states[name],
            targets,
            rate,
            base=self._base,
            anchor=self._fixed.get(config.loss.anchor),
            minibatches=config.learner.minibatches,
            epochs=config.learner.epochs,
        )
        return report

    def _models(self) -> Models:
        def teacher(calls: Sequence[Call]) -> dict[Call, np.ndarray]:
            return self.learner.score(self._fixed["teacher"], calls)

        def critic(calls: Sequence[Call]) -> dict[Call, np.ndarray]:
            assert self._critic is not None
            params = overlay(self._base, self.states[CRITIC].params)
            return self._critic.score(self._critic.scorer(params), calls)

        return Models(teacher, critic, self._model.chat.vocabulary.encode, self._model.max_length)


@contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[f"time/{phase}"] = time.perf_counter() - start
