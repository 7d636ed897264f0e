"""The training loop, with its logs, evaluations and checkpoints. It names no method and no role."""

import json
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import jax

from jaxagents.runs.backups import sound
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.log import Log, is_due
from jaxagents.runs.logged import evaluations_since_best
from jaxagents.runs.trackers import check_trackers
from jaxagents.support import hosts
from jaxagents.support.files import read_lines, write_text, writing
from jaxagents.support.garbage import rare_collections
from jaxagents.support.hub import read_json
from jaxagents.support.interrupts import noting_interrupts
from jaxagents.support.progress import counting, say
from jaxagents.training.annotation import Score
from jaxagents.training.evaluation import HeldOut
from jaxagents.training.identity import Identity
from jaxagents.training.model import Models, find_models
from jaxagents.training.restoring import latest_states, start_weights
from jaxagents.training.setup import Setup
from jaxagents.training.stored_weights import StoredWeights
from jaxagents.training.teacher import Teacher, check_teacher, needs_teacher, teacher_architecture
from jaxagents.training.trainer import Trainer
from jaxagents.types.engine import Engine
from jaxagents.types.errors import UserError

OnStep = Callable[[Mapping[str, Any]], None]


class Run:
    def __init__(self, setup: Setup, folder: RunFolder, engine: Engine | None = None) -> None:
        """Checks what it can before any weights are loaded or any passage is embedded."""
        self._setup, self._config, self._folder = setup, setup.config, folder
        check_trackers(setup.config.log.trackers)
        setup.check_data()
        self._identity = identity = Identity(setup, folder)
        self._resumes = identity.resumes()
        self._models = self._open_models()
        # A teacher's run may have gone on since, and the student must keep its target.
        record = read_json(sound(folder.teacher_record)) if self._resumes else {}
        self._teacher_step = record.get("step")
        self._teacher: Teacher | None = None
        if needs_teacher(setup) and (source := setup.config.teacher.source):
            self._teacher = check_teacher(source, self._teacher_step, setup, self._models)
        hosts.patiently(setup.corpora.check)  # It may read a corpus, whose size the rest needs.
        self._models.check()
        identity.add_corpus()
        if self._resumes and not identity.resumes():  # Nothing was trained, so it begins anew.
            self._resumes = False
            self._models = self._open_models()
            self._models.check()
        self._evaluator = setup.evaluator(self._models)
        self._held_out = [identity.named(self._evaluator.held_out(data)) for data in setup.held_out]
        self._trainer = Trainer(setup, self._models, engine or self._models.sampler())
        self._log: Log | None = None
        self._keys: dict[str, None] = {}
        self._tokens: float = 0
        self._stops: list[int] = []
        self._has_stalled = False

    def _open_models(self) -> Models:
        config, needs = self._config, self._setup.method.needs
        find = self._folder.checked_models if self._resumes else find_models
        models = Models(hosts.patiently(partial(find, config)), config, needs)
        models.main.teacher = teacher_architecture(config, needs, models.main.arch)
        return models

    @contextmanager
    def opened(self) -> Iterator["Run"]:
        """Locks the folder, and makes it this run's. A signal takes effect once it is let go."""
        folder = self._folder
        with folder.locked() if hosts.is_first() else nullcontext():
            if self._identity.resumes() != self._resumes:
                raise UserError(f"Another process has just trained in {folder.location}.")
            # Past this, all have read the folder, and the first one may change it.
            hosts.agree(data=self._identity.inputs.tasks, checkpoints=folder.checkpoints.steps())
            if self._resumes:
                self._go_to(folder.step(None))
            elif hosts.is_first():
                folder.clear()
                folder.store(self._config, self._identity.inputs)
                with writing(folder.model):
                    for key, model in self._models.items():
                        folder.model_files(key).mkdir()
                        model.describe_in(folder.model_files(key))
                folder.publish()
            yield self
        hosts.meet()
        if self._stops:
            signal.raise_signal(self._stops[0])
            if os.getpid() == 1:  # A container's first process is immune to that.
                sys.exit(128 + self._stops[0])

    def awaits_teacher(self) -> bool:
        """Whether the folder lacks the teacher that it needs."""
        steps = RunFolder(self._folder.teacher).checkpoints.steps()
        return self._uses_teacher() and self._teacher_step not in steps

    def train(self, on_step: OnStep | None = None) -> None:
        folder, pipeline = self._folder, self._trainer.pipeline
        with ExitStack() as stack:
            stack.callback(pipeline.cancel)
            with folder.checkpoints.writing():
                self._resume() if self._resumes else self._begin()
                done = self._trainer.step
                if hosts.is_first():
                    log = Log(self._config, folder, self._trainer.rollout_config.vocabulary, done)
                    self._log = stack.enter_context(closing(log))
                # Embedding may take hours, so it comes after all else that can fail.
                if not self._is_last(done):
                    self._setup.corpora.open_together(self._setup.training, hosts)
                stack.enter_context(rare_collections())
                if done and self._unscored(0):  # A gain needs a start that is scored the same way.
                    StoredWeights(self._models, folder, 0).publish_to(pipeline.latest_engine())
                    self._evaluate(0)
                    pipeline.forget()
                self._evaluate_and_prune(done)
                stack.enter_context(noting_interrupts(self._stops))
                self._take_steps(done, on_step, self._stops)
            if self._log:
                self._log.prune()

    def _take_steps(self, step: int, on_step: OnStep | None, stops: list[int]) -> None:
        config, checkpoints = self._config, self._folder.checkpoints
        with counting("Step", config.steps, step) as advance:
            while not self._is_last(step):
                step += 1
                metrics = self._take_step(step)
                advance(_status(metrics), self._expected_steps(step))
                stopping = any(hosts.share(bool(stops)))
                due = is_due(step, config.checkpoint.every) or self._evaluates(step)
                # Saving comes first, so that an evaluation which fails costs no training.
                if due or stopping or self._is_last(step):
                    checkpoints.save(
                        step,
                        self._trainer.states,
                        self._trainer.pipeline.older,
                        self._trainer.earlier,
                    )
                    if not stopping:
                        self._evaluate_and_prune(step)
                        stopping = any(hosts.share(bool(stops)))
                if on_step:
                    on_step(metrics)
                if stopping:
                    checkpoints.wait()
                    stops.append(signal.SIGTERM)  # Another host may have had the signal.
                    say(f"Saved step {step}. The same command resumes the run.")
                    break

    def _is_last(self, step: int) -> bool:
        spent = 0 < self._config.token_budget <= self._tokens
        return step >= self._config.steps or spent or self._has_stalled

    def _expected_steps(self, step: int) -> int:
        steps, budget = self._config.steps, self._config.token_budget
        if not (budget and self._tokens):
            return steps
        return min(steps, max(step, math.ceil(step * budget / self._tokens)))

    def _uses_teacher(self) -> bool:
        """A run that has no step left to take needs none, and it may have been deleted."""
        finished = self._resumes and self._is_last(self._trainer.step)
        return needs_teacher(self._setup) and not finished

    def _load_teacher(self) -> Score | None:
        if not self._uses_teacher():
            return None
        folder = self._folder
        teacher = self._teacher or check_teacher(
            str(folder.teacher), self._teacher_step, self._setup, self._models
        )
        if hosts.is_first() and not self._resumes:
            write_text(folder.teacher_record, json.dumps(teacher.record))
        return teacher.load() if self._models.main.learns else None

    def _begin(self) -> None:
        teacher = self._load_teacher()
        start = self._trainer.starting_weights(self._folder)
        self._identity.store(0, start, self._held_out)
        self._folder.checkpoints.save_start(start)
        self._trainer.begin(start, teacher)

    def _resume(self) -> None:
        folder, trainer = self._folder, self._trainer
        start = start_weights(folder, trainer, self._models)
        step, states, older = latest_states(folder, trainer, self._models)
        self._go_to(step)
        say(f"Resuming from step {step}.")
        teacher = self._load_teacher()
        self._identity.store(step, start, self._held_out)
        trainer.begin(start, teacher, states, older)

    def _go_to(self, step: int) -> None:
        taken = self._folder.metrics_until(step)
        self._tokens, last = hosts.share([sum(line["tokens"] for line in taken), taken[-1:]])[0]
        self._trainer.pipeline.step, self._keys = step, dict.fromkeys(last[0] if last else ())
        self._trainer.lowest_reward = last[0].get("lowest_reward") if last else None

    def _take_step(self, step: int) -> dict[str, Any]:
        start = time.perf_counter()
        with self._profiling(step):
            result = self._trainer.take_step()
        edited = any(first == step for first, _ in self._identity.inputs.code[1:])
        # A metric that has no value in this step stays, as null.
        metrics = (
            self._keys
            | result.metrics
            | {"code_changed": int(edited), "time/step": time.perf_counter() - start}
        )
        self._keys = dict.fromkeys(metrics)
        self._tokens += result.metrics["tokens"]
        if self._log:
            self._log.step(result.trees, result.credits, metrics)
        return metrics

    def _profiling(self, step: int) -> AbstractContextManager:
        if step in self._config.log.profile_steps:
            return jax.profiler.trace(self._folder.path / "profile")
        return nullcontext()

    def _evaluates(self, step: int) -> bool:
        due = step == 0 or self._is_last(step) or is_due(step, self._config.eval.every)
        return bool(self._held_out) and due

    def _unscored(self, step: int) -> list[HeldOut]:
        log, sets = self._log, self._held_out
        done = [bool(log and log.has_evaluation(step, one.way, len(one.tasks))) for one in sets]
        return [one for one, scored in zip(sets, hosts.share(done)[0], strict=True) if not scored]

    def _evaluate(self, step: int) -> None:
        if not (sets := self._unscored(step)):
            return
        for one in sets:
            self._setup.corpora.open_together([one.data], hosts)
        engine, history = self._trainer.pipeline.latest_engine(), self._folder.history(step)
        done = [self._evaluator.evaluate(engine, one, history) for one in sets]
        self._folder.checkpoints.wait()  # The last best one must stay until this is whole.
        if self._log:
            self._log.evaluation(step, done, self._held_out[0].way)

    def _evaluate_and_prune(self, step: int) -> None:
        """Pruning waits until it is known whether this step is the best."""
        if self._evaluates(step):
            self._evaluate(step)
        if self._log:
            self._log.prune()
        if patience := self._config.eval.patience:
            lines = read_lines(self._folder.evals) if self._log else []
            since = hosts.share(evaluations_since_best(lines, self._held_out[0].way))[0]
            self._has_stalled = since >= patience
            if self._has_stalled:
                say(f"Stopping at step {step}, as {since} evaluations have not beaten the best.")


def _status(metrics: Mapping[str, Any]) -> str:
    seconds = metrics["time/step"]
    speed = metrics["tokens"] / seconds
    return f"reward {metrics['reward']:.3f}  {seconds:.1f} s/step  {speed:,.0f} tokens/s"
