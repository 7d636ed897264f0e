"""The training loop, with its logs, evaluations and checkpoints. It names no method and no role."""

import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any

import jax

from jaxagents.assembly.builder import build
from jaxagents.assembly.questions import seen_by_run, write_seen
from jaxagents.assembly.setup import Setup
from jaxagents.assembly.teacher import load_for_run
from jaxagents.config.roles import CRITIC
from jaxagents.data.seen import SeenQuestions
from jaxagents.distributed import hosts
from jaxagents.runs.backups import backup_of
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.inputs import Inputs
from jaxagents.runs.logs.trackers import check_trackers
from jaxagents.runs.logs.writer import Log
from jaxagents.runs.resume.identity import Identity
from jaxagents.runs.retention import is_due
from jaxagents.support.files import writing
from jaxagents.support.garbage import rare_collections
from jaxagents.support.interrupts import noting_interrupts
from jaxagents.support.progress import counting, say
from jaxagents.training.checkpointing import (
    logged_progress,
    restore_starts,
    restore_state,
    save_state,
)
from jaxagents.training.monitor import Monitor
from jaxagents.training.pipeline import check_engine
from jaxagents.training.state import state_layout
from jaxagents.training.trainer import Trainer
from jaxagents.training.warm_start import starting_weights
from jaxagents.types.engine import Engine
from jaxagents.types.errors import UserError

OnStep = Callable[[Mapping[str, Any]], None]


class Run:
    """Trains a setup in a run folder: it begins or resumes, and takes steps until the run ends.

    Making one checks all that can be checked without weights. `opened` then locks the folder, and
    `train` does the work. `header` is what `config.json` says of the run besides its config.
    """

    def __init__(
        self, setup: Setup, folder: RunFolder, header: Mapping[str, Any], engine: Engine | None
    ) -> None:
        self._setup, self._config, self._folder, self._engine = setup, setup.config, folder, engine
        check_trackers(setup.config.log.trackers)
        check_engine(engine, setup.config.rollout.lag)
        team, task_sets = setup.team, [data.tasks for data in setup.training]
        inputs = Inputs(options=team.options, date=team.date, reward=team.reward_digest)
        code = team.source_digest + setup.method.source_digest
        self._identity = Identity(folder, setup.config, header, inputs, task_sets, code)
        self._resumes = self._identity.resumes()
        self._models, self._teacher = build(setup, folder if self._resumes else None, trains=True)
        self._identity.add_corpus()
        if self._resumes and not self._identity.resumes():  # It had not trained, and begins anew.
            self._resumes = False
            self._models, self._teacher = build(setup, trains=True)
        self._seen = hosts.with_heartbeat(self._seen_questions)
        self._monitor = Monitor(setup, self._models, folder, self._identity, self._seen)
        if self._resumes:
            self._monitor.continue_series()
        self._signals: list[int] = []

    def _seen_questions(self) -> SeenQuestions:
        """Returns the questions that this run's weights have seen, or will see.

        A resume needs neither the warm start's file nor the run that this one started from.
        """
        if not self._resumes:
            return self._setup.questions
        return seen_by_run(self._folder, self._config) | self._setup.training_questions

    @contextmanager
    def opened(self) -> Iterator["Run"]:
        """Locks the folder, and makes it this run's. A signal takes effect once it is let go."""
        folder = self._folder
        with folder.locked() if hosts.is_first() else nullcontext():
            if self._identity.resumes() != self._resumes:
                raise UserError(f"Another process has just trained in {folder.location}.")
            # Past this, all have read the folder, and the first one may change it.
            hosts.agree(data=self._identity.inputs.tasks, checkpoints=folder.checkpoints.steps())
            if hosts.is_first() and not self._resumes:
                folder.clear()
                self._identity.store()
                with writing(folder.model):
                    for key, model in self._models.items():
                        folder.model_files(key).mkdir()
                        model.describe_in(folder.model_files(key))
                folder.publish()
            yield self
        hosts.barrier()
        if self._signals:
            signal.raise_signal(self._signals[0])
            if os.getpid() == 1:  # A container's first process is immune to that.
                sys.exit(128 + self._signals[0])

    def awaits_teacher(self) -> bool:
        """Returns whether the run needs the teacher that it trains first, and lacks it."""
        if not self._resumes:
            return True
        folder, step = self._folder, self._folder.step(None)
        has_teacher = folder.teaching_step() in RunFolder(folder.teacher).checkpoints.steps()
        return not (self._is_last(step, logged_progress(folder, step)[0]) or has_teacher)

    def train(self, on_step: OnStep | None = None) -> None:
        """Takes steps until the run ends or a signal stops it. `on_step` gets their metrics."""
        folder, log = self._folder, None
        with ExitStack() as stack:
            with folder.checkpoints.writing():
                trainer = self._make_trainer()
                stack.callback(trainer.pipeline.cancel)
                if hosts.is_first():
                    log = Log(self._config, folder, trainer.rollout_config.vocabulary, trainer.step)
                    stack.enter_context(closing(log))
                # Embedding may take hours, so it comes after all else that can fail.
                if not self._is_last(trainer.step, trainer.state.tokens):
                    self._setup.corpora.open_together(self._setup.training, hosts)
                stack.enter_context(rare_collections())
                if self._resumes:
                    self._monitor.check_stored_scores(trainer, log)
                has_stalled = self._evaluate_and_prune(trainer, log)
                stack.enter_context(noting_interrupts(self._signals))
                if not has_stalled:
                    self._take_steps(trainer, log, on_step)
            if log:
                log.prune()

    def _make_trainer(self) -> Trainer:
        """Returns a trainer at the latest checkpoint, or at a step 0 that it has just saved."""
        setup, models, folder = self._setup, self._models, self._folder
        state, teacher = None, None
        if self._resumes:
            starts = restore_starts(folder, setup, models)
            state = restore_state(folder, state_layout(models, CRITIC in setup.method.needs))
        step, tokens = (state.step, state.tokens) if state else (0, 0)
        if self._resumes:
            say(f"Resuming from step {step}.")
        # A run that has no step left to take needs no teacher, and it may have been deleted.
        if setup.needs_teacher and not (self._resumes and self._is_last(step, tokens)):
            teacher = load_for_run(self._teacher, setup, models, folder, self._resumes)
        if not self._resumes:
            starts = {k: starting_weights(setup, models, m, folder) for k, m in models.items()}
        if hosts.is_first():
            write_seen(folder.questions, self._seen)
            write_seen(backup_of(folder.questions), self._seen)
        self._identity.store_launch(step, starts, self._monitor.fingerprints)
        if not self._resumes:
            folder.checkpoints.save_start(starts)
        return Trainer(setup, models, starts, teacher=teacher, state=state, engine=self._engine)

    def _take_steps(self, trainer: Trainer, log: Log | None, on_step: OnStep | None) -> None:
        config, has_stalled = self._config, False
        _, metrics = logged_progress(self._folder, trainer.step)
        with counting("Step", config.steps, trainer.step) as advance:
            while not (self._is_last(trainer.step, trainer.state.tokens) or has_stalled):
                # A metric that has no value in this step stays, as null.
                metrics = self._take_step(trainer, log, dict.fromkeys(metrics))
                advance(_status(metrics), self._expected_steps(trainer))
                stopping = any(hosts.all_gather(bool(self._signals)))
                # Saving comes first, so that an evaluation which fails costs no training.
                if stopping or self._saves(trainer):
                    save_state(self._folder, trainer.state)
                    if not stopping:
                        has_stalled = self._evaluate_and_prune(trainer, log)
                        stopping = any(hosts.all_gather(bool(self._signals)))
                if on_step:
                    on_step(metrics)
                if stopping:
                    self._folder.checkpoints.wait()
                    self._signals.append(signal.SIGTERM)  # Another host may have had the signal.
                    say(f"Saved step {trainer.step}. The same command resumes the run.")
                    break

    def _take_step(self, trainer: Trainer, log: Log | None, blanks: dict) -> dict[str, Any]:
        start, step = time.perf_counter(), trainer.step + 1
        is_profiled = step in self._config.log.profile_steps
        with _profiling(self._folder) if is_profiled else nullcontext():
            result = trainer.take_step()
        is_edited = any(first == step for first, _ in self._identity.inputs.code[1:])
        seconds = time.perf_counter() - start
        metrics = blanks | result.metrics | {"code_changed": int(is_edited), "time/step": seconds}
        if log:
            log.step(result.trees, result.credits, metrics)
        return metrics

    def _is_last(self, step: int, tokens: int) -> bool:
        return step >= self._config.steps or 0 < self._config.token_budget <= tokens

    def _expected_steps(self, trainer: Trainer) -> int:
        steps, budget, tokens = self._config.steps, self._config.token_budget, trainer.state.tokens
        if not (budget and tokens):
            return steps
        return min(steps, max(trainer.step, math.ceil(trainer.step * budget / tokens)))

    def _saves(self, trainer: Trainer) -> bool:
        is_regular = is_due(trainer.step, self._config.checkpoint.every)
        is_last = self._is_last(trainer.step, trainer.state.tokens)
        return is_regular or is_last or self._evaluates(trainer)

    def _evaluates(self, trainer: Trainer) -> bool:
        is_an_end = trainer.step == 0 or self._is_last(trainer.step, trainer.state.tokens)
        is_regular = is_due(trainer.step, self._config.eval.every)
        return bool(self._setup.held_out) and (is_an_end or is_regular)

    def _evaluate_and_prune(self, trainer: Trainer, log: Log | None) -> bool:
        """Evaluates the step if that is due. Returns whether `eval.patience` has run out."""
        if self._evaluates(trainer):
            self._monitor.evaluate(trainer, log)
        if log:  # Pruning waits until it is known whether this step is the best.
            log.prune()
        return self._monitor.has_stalled(trainer.step)


@contextmanager
def _profiling(folder: RunFolder) -> Iterator[None]:
    """Writes a JAX profiler trace of the block into the run folder, without Python's calls."""
    options = jax.profiler.ProfileOptions()
    # JAX's tracer of Python calls walks the interpreter's threads with no lock. It crashes the
    # process if one of XLA's or TensorStore's threads enters Python just then.
    options.python_tracer_level = 0
    with jax.profiler.trace(folder.path / "profile", profiler_options=options):
        yield


def _status(metrics: Mapping[str, Any]) -> str:
    seconds = metrics["time/step"]
    speed = metrics["tokens"] / seconds
    return f"reward {metrics['reward']:.3f}  {seconds:.1f} s/step  {speed:,.0f} tokens/s"
