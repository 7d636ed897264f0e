"""One training step: tasks -> trees -> credit -> loss table -> update -> published weights."""

import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from ml_collections import ConfigDict

from jaxagents.credit.rules import Credit, Models
from jaxagents.credit.table import Target, value_table
from jaxagents.learning.learner import Learner, Report, Scorer
from jaxagents.learning.optimizer import TrainState, learning_rate
from jaxagents.model.decoder import Params
from jaxagents.model.lora import overlay
from jaxagents.rollout.setting import FROZEN, Setting
from jaxagents.run.checkpoints import CRITIC, START
from jaxagents.run.health import refuse_outages
from jaxagents.run.hosts import grow_together, share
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
            self.sampler.publish({FROZEN: start})
        self._base = start if model.lora else None
        if START in self._method.needs or self._config.teacher.source == START:
            self._fixed[START] = self.learner.scorer(self._base or model.frozen(start))
        if teacher := teacher or self._fixed.get(START):
            self._fixed["teacher"] = teacher
        learners = dict.fromkeys(self._policies, self.learner)
        learners |= {CRITIC: self._critic} if self._critic else {}
        for name, learner in learners.items():
            if restore:
                self.states[name] = restore(name, learner.programs.state_layout)
            elif model.lora or name == CRITIC:
                key = np.array([self._config.seed % 2**32, zlib.crc32(name.encode())], np.uint32)
                self.states[name] = learner.init(learner.programs.start(start, key))
            else:
                self.states[name] = learner.init(start)
        self.publish()

    def publish(self) -> None:
        trained = {name: self.states[name].params for name in self._policies}
        self.sampler.publish(trained, FROZEN if self._base else None)

    def _withdraw(self) -> None:
        self.sampler.withdraw(self._policies)
        self._model.backend.after_freeing()

    def step(self, step: int, tasks: Sequence[Task]) -> StepResult:
        seconds: dict[str, float] = {}
        with _timed(seconds, "rollout"):
            trees = grow_together(self._setting, self.sampler, self._method.seeds(step, tasks))
            refuse_outages(trees, self._config.rollout.max_excluded)
        sampled = sum(map(Counter, share(self.sampler.counts)), Counter[str]())
        if self._model.backend.frees_early:
            self._withdraw()
        with _timed(seconds, "credit"):
            credits, targets = self._method.credit(step, trees, self._models())
        with _timed(seconds, "update"):
            learned = self.learn(step, trees, credits, targets)
        self.publish()
        fused = self._model.fused_attention()
        metrics = {
            "step": step,
            **rollout_metrics(trees, credits),
            **learned,
            "tokens": sampled["prompt"] + sampled["decoded"],
            **{f"tokens/{name}": count for name, count in sorted(sampled.items())},
            **{f"fused_attention/{part}": int(on) for part, on in fused.items()},
            **seconds,
        }
        return StepResult(trees, credits, metrics)

    def learn(
        self,
        step: int,
        trees: Sequence[Tree],
        credits: Mapping[Call, Credit],
        targets: Sequence[Target],
    ) -> dict[str, float]:
        config, schedule = self._config, self._config.optimizer
        scale = learning_rate(step, 1.0, schedule.warmup_steps, schedule.decay_steps)

        def update(name: str, learner: Learner, own: Sequence[Target], peak: float) -> Report:
            self.states[name], report = learner.update(
                self.states[name],
                own,
                scale * peak,
                base=self._base,
                anchor=self._fixed.get(config.loss.anchor),
                minibatches=config.learner.minibatches,
                epochs=config.learner.epochs,
                make_room=self._withdraw,
            )
            return report

        reports = []
        for name in self._policies:
            own = [target for target in targets if target.call.weights == name]
            reports.append(update(name, self.learner, own, schedule.learning_rate))
        metrics = update_metrics(Report.of_all(reports))
        if self._critic:
            fits = value_table(trees, credits)
            report = update(CRITIC, self._critic, fits, config.critic.learning_rate)
            metrics |= critic_metrics(credits, report)
            metrics["non_finite_updates"] += report.non_finite
        return metrics | {"learning_rate": scale * schedule.learning_rate}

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
