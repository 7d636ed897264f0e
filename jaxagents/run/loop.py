"""The training loop, with its logs, evaluations and checkpoints. It names no method and no role."""

import json
import math
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxagents.errors import UserError
from jaxagents.files import read_lines, write_text
from jaxagents.hub import read_json
from jaxagents.progress import counting, say
from jaxagents.run import datasets, hosts
from jaxagents.run.checkpoints import START
from jaxagents.run.datasets import Corpora, Dataset, read_datasets
from jaxagents.run.evaluation import evaluate
from jaxagents.run.folder import RunFolder
from jaxagents.run.garbage import rare_collections
from jaxagents.run.interrupts import noting_interrupts
from jaxagents.run.log import Log, is_due
from jaxagents.run.method import Method
from jaxagents.run.models import Model, find_model
from jaxagents.run.players import Players
from jaxagents.run.roles import trained_weights
from jaxagents.run.teacher import Teacher, check_teacher, stage_one
from jaxagents.run.trainer import Trainer
from jaxagents.run.warm_start import starting_weights
from jaxagents.tasks.mixing import TaskStream, overlap

OnStep = Callable[[Mapping[str, Any]], None]


class Run:
    def __init__(
        self, config: ConfigDict, folder: RunFolder, corpora: Corpora | None = None
    ) -> None:
        """Checks what it can before any weights are loaded or any passage is embedded."""
        self._config, self._folder = config, folder
        players, method = Players(config), Method(config)
        players.check_reward()
        if config.steps and not trained_weights(config):
            raise UserError("No role is trained, so there is nothing to take steps for.")
        self._training = training = read_datasets(config.data.train, config)
        if not training:
            raise UserError("There is no training data. Set data.train.")
        self._held_out = read_datasets(config.data.eval, config)
        _warn_of_overlap(training, self._held_out)
        sets = [data.tasks for data in training]
        self._tasks = TaskStream(sets, config.data.weights or None, config.seed)
        self._data_digest = datasets.digest(training)
        self._resumes = folder.can_resume(config, self._data_digest)

        self._corpora = corpora = corpora or Corpora(config)
        files = hosts.patiently(
            lambda: folder.model if self._resumes else find_model(config.model.name)
        )
        self._model = model = Model(files, config, method.needs)
        self._setting = players.setting(model.chat)
        taught = "teacher" in method.needs and config.teacher.source != START
        self._teacher = _teacher(config, folder, model, corpora, self._resumes) if taught else None
        hosts.patiently(corpora.check)  # It may read a whole corpus, whose size the rest needs.
        model.refuse_what_cannot_fit()
        in_training = players.setting(self._model.chat, training=True)
        in_training = replace(in_training, open_search=corpora.for_sets(training).open)
        self._trainer = Trainer(config, self._model, method, in_training)
        self._log: Log | None = None
        self._tokens: float = 0

    def train(self, on_step: OnStep | None = None) -> None:
        folder, stops = self._folder, list[int]()
        with ExitStack() as stack:
            if hosts.is_first():
                stack.enter_context(folder.locked())
            if folder.can_resume(self._config, self._data_digest) != self._resumes:
                raise UserError(f"Another process has just trained in {folder.location}.")
            # Past this, all have read the folder, and the first one may change it.
            hosts.agree(data=self._data_digest, checkpoints=folder.checkpoints.steps())
            with folder.checkpoints.writing():
                done = self._resume() if self._resumes else self._begin()
                if hosts.is_first():
                    log = Log(self._config, folder, self._model.chat.vocabulary, done)
                    self._log = stack.enter_context(closing(log))
                # Embedding may take hours, so it comes after all else that can fail.
                if not self._is_last(done):
                    self._corpora.open_together(self._training, hosts)
                stack.enter_context(rare_collections())
                self._evaluate_and_prune(done)
                stack.enter_context(noting_interrupts(stops))
                self._take_steps(done, on_step, stops)
            if self._log:
                self._log.prune()
        hosts.meet()
        if stops:
            signal.raise_signal(stops[0])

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
                    checkpoints.save(step, self._trainer.states)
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
        return step >= self._config.steps or 0 < self._config.token_budget <= self._tokens

    def _expected_steps(self, step: int) -> int:
        steps, budget = self._config.steps, self._config.token_budget
        if not (budget and self._tokens):
            return steps
        return min(steps, max(step, math.ceil(step * budget / self._tokens)))

    def _begin(self) -> int:
        folder, model = self._folder, self._model
        if hosts.is_first():
            folder.clear()
            folder.store(self._config, self._data_digest)
            folder.model.mkdir()
            model.describe_in(folder.model)
            folder.publish()
        teacher = self._teacher() if self._teacher else None
        if teacher and hosts.is_first():
            write_text(folder.teacher_record, json.dumps(teacher.record))
        scorer = teacher.load() if teacher else None
        start = starting_weights(model, self._setting, self._config)
        folder.checkpoints.save_start(start)
        self._trainer.begin(start, scorer)
        return 0

    def _resume(self) -> int:
        folder, model = self._folder, self._model
        step = folder.step(None)
        say(f"Resuming from step {step}.")
        taken = [line["tokens"] for line in read_lines(folder.metrics) if line["step"] <= step]
        self._tokens = hosts.share(sum(taken))[0]
        # A run that has no step left to take needs no teacher, which may have been deleted.
        teacher = self._teacher().load() if self._teacher and not self._is_last(step) else None
        restore = partial(folder.checkpoints.state, step) if step else None
        layout = model.layout(model.start_dtype)
        self._trainer.begin(folder.checkpoints.weights(0, START, layout), teacher, restore)
        if hosts.is_first():
            folder.store(self._config, self._data_digest)
        return step

    def _take_step(self, step: int) -> dict[str, Any]:
        start = time.perf_counter()
        with self._profiling(step):
            tasks = self._tasks.batch(step - 1, self._config.rollout.tasks)
            result = self._trainer.step(step, tasks)
        metrics = {**result.metrics, "time/step": time.perf_counter() - start}
        self._tokens += metrics["tokens"]
        if self._log:
            self._log.step(result, metrics)
        return metrics

    def _profiling(self, step: int) -> AbstractContextManager:
        if step in self._config.log.profile_steps:
            return jax.profiler.trace(self._folder.path / "profile")
        return nullcontext()

    def _evaluates(self, step: int) -> bool:
        due = step == 0 or self._is_last(step) or is_due(step, self._config.eval.every)
        return bool(self._held_out) and due

    def _evaluate_and_prune(self, step: int) -> None:
        """Pruning waits until it is known whether this step is the best."""
        if hosts.share(self._evaluates(step) and not self._folder.eval_items(step).exists())[0]:
            for data in self._held_out:
                self._corpora.open_together([data], hosts)
            sampler, rest = self._trainer.sampler, (self._corpora, self._config)
            done = [evaluate(self._setting, sampler, data, *rest) for data in self._held_out]
            self._folder.checkpoints.wait()  # The last best one must stay until this is whole.
            if self._log:
                self._log.evaluation(step, done)
        if self._log:
            self._log.prune()


def _teacher(
    config: ConfigDict, folder: RunFolder, student: Model, corpora: Corpora, resumes: bool
) -> Callable[[], Teacher]:
    """Checks the teacher, or the run that is to train it. The result gets it ready."""
    # A teacher's run may have gone on since, and the student must keep its target.
    step = read_json(folder.teacher_record).get("step") if resumes else None
    first = stage_one(config)
    if first is None:
        checked = check_teacher(config.teacher.source, step, student, config)
        return lambda: checked
    Players(first).check_reward()
    Method(first)

    def train() -> Teacher:
        own = RunFolder(folder.teacher)
        if step not in own.checkpoints.steps():
            say("Stage 1: the teacher.")
            Run(first, own, corpora).train()  # It has the student's data, and so its index.
        say("Stage 2: the student.")
        return check_teacher(str(folder.teacher), step, student, config)

    return train


def _status(metrics: Mapping[str, float]) -> str:
    seconds = metrics["time/step"]
    speed = metrics["tokens"] / seconds
    return f"reward {metrics['reward']:.3f}  {seconds:.1f} s/step  {speed:,.0f} tokens/s"


def _warn_of_overlap(training: Sequence[Dataset], held_out: Sequence[Dataset]) -> None:
    seen = [task for data in training for task in data.tasks]
    for data in held_out:
        if leaked := overlap(seen, data.tasks):
            say(f"Warning: {len(leaked)} questions of {data.name} also occur in the training data.")
