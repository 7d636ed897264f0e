"""The training loop, with its logs, evaluations and checkpoints. It names no method and no role."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxagents.errors import UserError
from jaxagents.learning.learner import Scorer
from jaxagents.run import datasets
from jaxagents.run.checkpoints import START
from jaxagents.run.datasets import Corpora, Dataset, read_datasets
from jaxagents.run.evaluation import evaluate, paired_gain
from jaxagents.run.files import append_line, read_lines, write_lines
from jaxagents.run.folder import RunFolder
from jaxagents.run.health import Warnings
from jaxagents.run.interrupts import deferred_interrupts
from jaxagents.run.method import Method
from jaxagents.run.models import Model, find_model
from jaxagents.run.players import Players
from jaxagents.run.progress import counting, say
from jaxagents.run.records import tree_record
from jaxagents.run.roles import trained_weights
from jaxagents.run.teacher import check_teacher, stage_one
from jaxagents.run.trainer import Trainer
from jaxagents.run.warm_start import starting_weights
from jaxagents.tasks.mixing import TaskStream, overlap

OnStep = Callable[[Mapping[str, Any]], None]


class Run:
    def __init__(self, config: ConfigDict, folder: RunFolder) -> None:
        """Checks what is quick to check before it loads a model."""
        self._config, self._folder = config, folder
        players, method = Players(config), Method(config)
        if config.steps and not trained_weights(config):
            raise UserError("No role is trained, so there is nothing to take steps for.")
        training = read_datasets(config.data.train, config)
        if not training:
            raise UserError("There is no training data. Set data.train.")
        self._held_out = read_datasets(config.data.eval, config)
        _warn_of_overlap(training, self._held_out)
        sets = [data.tasks for data in training]
        self._tasks = TaskStream(sets, config.data.weights or None, config.seed)
        self._data_digest = datasets.digest(training)
        self._resumes = folder.can_resume(config, self._data_digest)

        self._corpora, self._warnings = Corpora(config), Warnings(config)
        corpus = self._corpora.for_sets(training)
        if config.data.corpus:
            corpus.open()
        self._model = Model(
            folder.model if self._resumes else find_model(config.model.name), config
        )
        self._setting = players.setting(self._model.chat)
        in_training = players.setting(self._model.chat, training=True)
        in_training = replace(in_training, open_search=corpus.open)
        self._trainer = Trainer(config, self._model, method, in_training)
        self._teacher = _teacher(config, folder, self._model) if "teacher" in method.needs else None

    def train(self, on_step: OnStep | None = None) -> None:
        folder = self._folder
        with folder.locked():
            with folder.checkpoints.writing():
                done = self._resume() if self._resumes else self._begin()
                self._evaluate_and_prune(done)
                self._take_steps(done, on_step)
            self._prune()

    def _take_steps(self, done: int, on_step: OnStep | None) -> None:
        config, checkpoints = self._config, self._folder.checkpoints
        with counting("Step", config.steps, done) as advance, deferred_interrupts() as stops:
            for step in range(done + 1, config.steps + 1):
                metrics = self._take_step(step)
                advance(_status(metrics))
                # Saving comes first, so that an evaluation which fails costs no training.
                stopping = bool(stops)
                due = _due(step, config.checkpoint.every) or self._evaluates(step)
                if due or stopping or step == config.steps:
                    checkpoints.save(step, self._trainer.states)
                    if not stopping:
                        self._evaluate_and_prune(step)
                if stopping:
                    checkpoints.wait()
                    say(f"Saved step {step}. The same command resumes the run.")
                    break
                if on_step:
                    on_step(metrics)
            checkpoints.wait()

    def _begin(self) -> int:
        folder, model = self._folder, self._model
        folder.clear()
        folder.store(self._config, self._data_digest)
        teacher = self._teacher and self._teacher()
        start = starting_weights(model, self._setting, self._config)
        folder.model.mkdir()
        model.describe_in(folder.model)
        folder.checkpoints.save_start(start)
        self._trainer.begin(start, teacher)
        return 0

    def _resume(self) -> int:
        folder, model = self._folder, self._model
        step = folder.step(None)
        say(f"Resuming from step {step}.")
        # A run that has no step left to take needs no teacher, which may have been deleted.
        teacher = self._teacher() if self._teacher and step < self._config.steps else None
        restore = partial(folder.checkpoints.state, step) if step else None
        layout = model.layout(model.start_dtype)
        self._trainer.begin(folder.checkpoints.weights(0, START, layout), teacher, restore)
        folder.store(self._config, self._data_digest)
        folder.forget_after(step)
        return step

    def _take_step(self, step: int) -> dict[str, float]:
        config, start = self._config, time.perf_counter()
        with self._profiling(step):
            result = self._trainer.step(step, self._tasks.batch(step - 1, config.rollout.tasks))
        metrics = {**result.metrics, "time/step": time.perf_counter() - start}
        append_line(self._folder.metrics, metrics)
        if metrics["non_finite_updates"]:
            say(f"Step {step}: the gradient was not finite, and was not applied.")
        self._warnings.check(result.trees)
        if config.log.episodes_every and (step == 1 or _due(step, config.log.episodes_every)):
            vocabulary, trees = self._model.chat.vocabulary, result.trees[: config.log.trees]
            records = [tree_record(tree, result.credits, vocabulary) for tree in trees]
            write_lines(self._folder.episodes(step), records)
        return metrics

    def _profiling(self, step: int) -> AbstractContextManager:
        if step in self._config.log.profile_steps:
            return jax.profiler.trace(self._folder.path / "profile")
        return nullcontext()

    def _evaluates(self, step: int) -> bool:
        config = self._config
        return bool(self._held_out) and (step in (0, config.steps) or _due(step, config.eval.every))

    def _evaluate_and_prune(self, step: int) -> None:
        """Pruning waits until it is known whether this step is the best."""
        folder = self._folder
        if self._evaluates(step) and not folder.eval_items(step).exists():
            self._evaluate(step)
        self._prune()

    def _prune(self) -> None:
        folder = self._folder
        latest = folder.checkpoints.steps()[-self._config.checkpoint.keep :]
        folder.checkpoints.prune(keep={0, *folder.best_steps(), *latest})

    def _evaluate(self, step: int) -> None:
        folder, items = self._folder, []
        before = read_lines(folder.eval_items(0)) if step else []
        lines = [line for line in read_lines(folder.evals) if line["step"] != step]
        for data in self._held_out:
            done = evaluate(self._setting, self._trainer.sampler, data, self._corpora, self._config)
            lines.append({"step": step, **done.summary, **paired_gain(done.items, before)})
            items += done.items
            say(_scores(lines[-1]))
        write_lines(folder.evals, lines)
        write_lines(folder.eval_items(step), items)


def _teacher(config: ConfigDict, folder: RunFolder, student: Model) -> Callable[[], Scorer]:
    """Checks the teacher, or the run that is to train it. The result gets it ready."""
    first = stage_one(config)
    if first is None:
        return check_teacher(config.teacher.source, student, config)
    Players(first), Method(first)

    def train_and_load() -> Scorer:
        say("Stage 1: the teacher.")
        Run(first, RunFolder(folder.teacher)).train()
        say("Stage 2: the student.")
        return check_teacher(str(folder.teacher), student, config)()

    return train_and_load


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _status(metrics: Mapping[str, float]) -> str:
    seconds = metrics["time/step"]
    speed = (metrics.get("tokens/prompt", 0) + metrics.get("tokens/decoded", 0)) / seconds
    return f"reward {metrics['reward']:.3f}  {seconds:.1f} s/step  {speed:,.0f} tokens/s"


def _scores(line: Mapping[str, Any]) -> str:
    text = f"Step {line['step']}, {line['dataset']}: {line['score']:.3f} ± {line['score_se']:.3f}"
    return text + (f" ({line['gain']:+.3f} ± {line['gain_se']:.3f})" if "gain" in line else "")


def _warn_of_overlap(training: Sequence[Dataset], held_out: Sequence[Dataset]) -> None:
    seen = [task for data in training for task in data.tasks]
    for data in held_out:
        if leaked := overlap(seen, data.tasks):
            say(f"Warning: {len(leaked)} questions of {data.name} also occur in the training data.")
