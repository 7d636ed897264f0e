"""The training loop, with its logs, evaluations and checkpoints. It names no method and no role."""

import json
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from jaxagents.config.roles import earlier_weights
from jaxagents.data.seen import SeenQuestions
from jaxagents.distributed import hosts
from jaxagents.runs.backups import sound
from jaxagents.runs.checkpoints import Damaged
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.log import Log
from jaxagents.runs.logged import best_steps, evaluations_since_best
from jaxagents.runs.retention import is_due
from jaxagents.runs.scores import Evaluation
from jaxagents.runs.trackers import check_trackers
from jaxagents.support.files import read_lines, write_text, writing
from jaxagents.support.garbage import rare_collections
from jaxagents.support.hub import read_json
from jaxagents.support.interrupts import noting_interrupts
from jaxagents.support.progress import counting, say
from jaxagents.training.annotation import Score
from jaxagents.training.evaluation import HeldOut
from jaxagents.training.identity import Identity
from jaxagents.training.model import Models, find_models
from jaxagents.training.questions import seen_by_run
from jaxagents.training.rescoring import changed_scores
from jaxagents.training.restoring import latest_states, start_weights
from jaxagents.training.setup import Setup
from jaxagents.training.stored_weights import StoredWeights
from jaxagents.training.teacher import (
    Teacher,
    check_teacher,
    copied_teacher,
    may_vanish,
    needs_teacher,
    teacher_architecture,
)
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
        if needs_teacher(setup) and setup.config.teacher.source:
            self._teacher = self._copied_teacher(self._models) or self._check_teacher()
        # It may read a corpus, whose size the rest needs.
        hosts.with_heartbeat(setup.corpora.check)
        self._models.check()
        identity.add_corpus()
        if self._resumes and not identity.resumes():  # Nothing was trained, so it begins anew.
            self._resumes, self._teacher, self._teacher_step = False, None, None
            self._models = self._open_models()
            self._models.check()
        self._seen = hosts.with_heartbeat(self._seen_questions)
        self._evaluator = setup.evaluator(self._models, self._seen)
        self._held_out = [self._evaluator.held_out(data) for data in setup.held_out]
        if self._resumes:
            self._held_out = list(map(identity.continued, self._held_out))
        self._trainer = Trainer(setup, self._models, engine or self._models.sampler())
        self._log: Log | None = None
        self._keys: dict[str, None] = {}
        self._tokens: float = 0
        self._stops: list[int] = []
        self._has_stalled = False

    def _seen_questions(self) -> SeenQuestions:
        """Returns the questions that this run's weights have seen, or will see.

        A resume needs neither the warm start's file nor the run that this one started from.
        """
        if not self._resumes:
            return self._setup.questions
        return seen_by_run(self._folder, self._config) | self._setup.training_questions

    def _open_models(self) -> Models:
        config, needs = self._config, self._setup.method.needs
        find = self._folder.checked_models if self._resumes else find_models
        models = Models(hosts.with_heartbeat(partial(find, config)), config, needs)
        if copy := self._copied_teacher(models):
            models.main.teacher = copy.model.arch
        else:
            models.main.teacher = teacher_architecture(config, needs, models.main.arch)
        return models

    def _copied_teacher(self, models: Models) -> Teacher | None:
        return copied_teacher(self._folder, models) if self._resumes else None

    def _check_teacher(self) -> Teacher:
        source = self._config.teacher.source or str(self._folder.teacher)
        return check_teacher(source, self._teacher_step, self._setup, self._models)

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
        hosts.barrier()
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
                if self._resumes:
                    self._check_stored_scores(done)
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
                stopping = any(hosts.all_gather(bool(stops)))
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
                        stopping = any(hosts.all_gather(bool(stops)))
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
        teacher = self._teacher or self._check_teacher()
        if hosts.is_first() and not self._resumes:
            write_text(folder.teacher_record, json.dumps(teacher.record))
        if not self._models.main.learns:
            return None
        if teacher.model.folder == folder.teacher_model:
            try:
                return teacher.load()
            except Damaged:
                say("The run's copy of its teacher is damaged, and is made again.")
                teacher = self._check_teacher()
        source = self._config.teacher.source
        return teacher.load(copy_into=folder if source and may_vanish(source) else None)

    def _begin(self) -> None:
        teacher = self._load_teacher()
        start = self._trainer.starting_weights(self._folder)
        self._identity.store(0, start, self._held_out, self._seen)
        self._folder.checkpoints.save_start(start)
        self._trainer.begin(start, teacher)

    def _resume(self) -> None:
        folder, trainer = self._folder, self._trainer
        start = start_weights(folder, trainer, self._models)
        step, states, older = latest_states(folder, trainer, self._models)
        self._go_to(step)
        say(f"Resuming from step {step}.")
        teacher = self._load_teacher()
        self._identity.store(step, start, self._held_out, self._seen)
        trainer.begin(start, teacher, states, older)

    def _go_to(self, step: int) -> None:
        taken = self._folder.metrics_until(step)
        tokens = sum(line["tokens"] for line in taken)
        self._tokens, last = hosts.all_gather([tokens, taken[-1:]])[0]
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
        done = hosts.all_gather(done)[0]
        return [one for one, scored in zip(sets, done, strict=True) if not scored]

    def _check_stored_scores(self, done: int) -> None:
        """Begins a new series for each set on which step 0, or the best step, scores otherwise."""
        for number, held_out in enumerate(self._held_out):
            for step, stored in self._scores_to_check(held_out):
                if not (today := self._rescored(held_out, step, stored, done)):
                    continue
                say(
                    f"Step {step} no longer gets its stored scores on {held_out.data.name}, so "
                    "later scores are not compared with the earlier ones."
                )
                logged = {line.get("way") for line in read_lines(self._folder.evals)}
                base = self._evaluator.held_out(held_out.data).way
                way = f"{base}-{hosts.all_gather(len(logged))[0] + 1}"
                self._held_out[number] = replace(held_out, way=way)
                if self._log and step == 0:
                    self._log.evaluation(0, [today.in_way(way)], self._held_out[0].way)
                self._identity.store_ways(self._held_out)
                break

    def _scores_to_check(self, held_out: HeldOut) -> list[tuple[int, list[dict[str, Any]]]]:
        """Returns the steps that later scores are compared with, each with its stored items."""
        found = []
        if log := self._log:
            lines = [x for x in read_lines(self._folder.evals) if x.get("way") == held_out.way]
            # A later step's weights alone do not bring back the snapshot that it played against.
            best = () if earlier_weights(self._config) else best_steps(lines)
            for step in sorted({0, *best} & set(self._folder.checkpoints.steps())):
                if log.has_evaluation(step, held_out.way, len(held_out.tasks)):
                    items = [item for item in log.items(step) if item.get("way") == held_out.way]
                    found.append((step, items))
        return hosts.all_gather(found)[0]

    def _rescored(
        self, held_out: HeldOut, step: int, stored: list[dict[str, Any]], done: int
    ) -> Evaluation | None:
        """Returns today's evaluation of a stored step, if it differs from the `stored` one."""
        pipeline, folder = self._trainer.pipeline, self._folder
        self._setup.corpora.open_together([held_out.data], hosts)
        engine = pipeline.latest_engine()
        try:
            StoredWeights(self._models, folder, step).publish_to(engine)
            evaluate = partial(self._evaluator.evaluate, engine, held_out, folder.history(step))
            whole = not self._identity.source_is_unchanged()
            return changed_scores(evaluate, stored, whole, seed=done)
        except Damaged:  # Training does not need the best step's checkpoint.
            return None
        finally:
            pipeline.forget()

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
            since = hosts.all_gather(evaluations_since_best(lines, self._held_out[0].way))[0]
            self._has_stalled = since >= patience
            if self._has_stalled:
                say(f"Stopping at step {step}, as {since} evaluations have not beaten the best.")


def _status(metrics: Mapping[str, Any]) -> str:
    seconds = metrics["time/step"]
    speed = metrics["tokens"] / seconds
    return f"reward {metrics['reward']:.3f}  {seconds:.1f} s/step  {speed:,.0f} tokens/s"
