"""Evaluates a run as it trains, and keeps its scores comparable across resumes.

Scores that compare with each other form a series, which a fingerprint names. The logs call the
fingerprint `way`.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from jaxagents.assembly.models import Models
from jaxagents.assembly.setup import Setup
from jaxagents.assembly.stored_weights import StoredWeights
from jaxagents.config.roles import snapshot_sources
from jaxagents.data.seen import SeenQuestions
from jaxagents.distributed import hosts
from jaxagents.inference.evaluation import Evaluator, HeldOut
from jaxagents.runs.checkpoints import Damaged
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.logs.reader import best_steps
from jaxagents.runs.logs.scores import Evaluation
from jaxagents.runs.logs.writer import Log
from jaxagents.runs.resume.identity import Identity
from jaxagents.runs.resume.rescoring import changed_scores
from jaxagents.support.progress import say
from jaxagents.training.trainer import Trainer
from jaxagents.types.engine import Engine


class Monitor:
    """Scores a run's steps on its held-out sets. Every host calls it, and the first has the log."""

    def __init__(
        self,
        setup: Setup,
        models: Models,
        folder: RunFolder,
        identity: Identity,
        seen: SeenQuestions,
    ) -> None:
        self._setup, self._models, self._folder, self._identity = setup, models, folder, identity
        self._evaluator = Evaluator(setup, models, seen)
        self._sets = [self._evaluator.held_out(data) for data in setup.held_out]

    @property
    def fingerprints(self) -> list[str]:
        """Returns each set's present series. The first set picks the best step."""
        return [held_out.fingerprint for held_out in self._sets]

    def continue_series(self) -> None:
        """Gives each set the fingerprint and the name under which the run last logged it."""
        for index, held_out in enumerate(self._sets):
            logged, name = self._identity.logged_series(held_out.fingerprint, held_out.data.name)
            data = replace(held_out.data, name=name)
            self._sets[index] = replace(held_out, fingerprint=logged, data=data)

    def evaluate(self, trainer: Trainer, log: Log | None) -> None:
        """Scores the trainer's step on each set that has no score of it yet."""
        if sets := self._unscored(trainer.step, log):
            self._score(trainer.step, sets, trainer.pipeline.latest_engine(trainer.state), log)

    def has_stalled(self, step: int) -> bool:
        """Returns whether `eval.patience` evaluations in a row have not beaten the best."""
        if not (patience := self._setup.config.eval.patience):
            return False
        lines = self._series(self._sets[0]) if hosts.is_first() else []
        since = hosts.all_gather(sum(line["step"] > min(best_steps(lines)) for line in lines))[0]
        if since >= patience:
            say(f"Stopping at step {step}, as {since} evaluations have not beaten the best.")
        return since >= patience

    def check_stored_scores(self, trainer: Trainer, log: Log | None) -> None:
        """Begins a new series for each set on which step 0, or the best step, scores otherwise."""
        for index, held_out in enumerate(self._sets):
            for step, stored in self._stored_scores(held_out, log):
                if not (today := self._rescored(trainer, held_out, step, stored)):
                    continue
                say(
                    f"Step {step} no longer gets its stored scores on {held_out.data.name}, so "
                    "later scores are not compared with the earlier ones."
                )
                count = hosts.all_gather(len({line["way"] for line in self._folder.evaluations()}))
                fresh = f"{self._evaluator.held_out(held_out.data).fingerprint}-{count[0] + 1}"
                self._sets[index] = replace(held_out, fingerprint=fresh)
                if log and step == 0:
                    log.evaluation(0, [today.in_series(fresh)], self.fingerprints[0])
                self._identity.store(self.fingerprints)
                break
        # A gain needs a start that is scored in the same way.
        if trainer.step and (sets := self._unscored(0, log)):
            with self._engine_at(trainer, 0) as engine:
                self._score(0, sets, engine, log)

    def _score(self, step: int, sets: list[HeldOut], engine: Engine, log: Log | None) -> None:
        for held_out in sets:
            self._setup.corpora.open_together([held_out.data], hosts)
        history = self._folder.history(step)
        evaluations = [self._evaluator.evaluate(engine, held_out, history) for held_out in sets]
        self._folder.checkpoints.wait()  # The last best checkpoint must stay until this is whole.
        if log:
            log.evaluation(step, evaluations, self.fingerprints[0])

    def _series(self, held_out: HeldOut) -> list[dict[str, Any]]:
        return [line for line in self._folder.evaluations() if line["way"] == held_out.fingerprint]

    def _unscored(self, step: int, log: Log | None) -> list[HeldOut]:
        mine = [bool(log and log.items(step, s.fingerprint, len(s.tasks))) for s in self._sets]
        is_scored = hosts.all_gather(mine)[0]
        return [s for s, scored in zip(self._sets, is_scored, strict=True) if not scored]

    def _stored_scores(self, held_out: HeldOut, log: Log | None) -> list[tuple[int, list[dict]]]:
        """Returns the steps that later scores are compared with, each with its stored items."""
        stored = []
        if log:
            steps = {0}
            # A later step's weights alone do not bring back the snapshot that it played against.
            if not snapshot_sources(self._setup.config):
                steps |= best_steps(self._series(held_out))
            for step in sorted(steps & set(self._folder.checkpoints.steps())):
                if items := log.items(step, held_out.fingerprint, len(held_out.tasks)):
                    stored.append((step, items))
        return hosts.all_gather(stored)[0]

    def _rescored(
        self, trainer: Trainer, held_out: HeldOut, step: int, stored: list[dict]
    ) -> Evaluation | None:
        """Returns today's evaluation of a stored step, if it differs from the `stored` one."""
        self._setup.corpora.open_together([held_out.data], hosts)
        # Training does not need the best step's checkpoint, so damage to it stops nothing.
        with suppress(Damaged), self._engine_at(trainer, step) as engine:
            history = self._folder.history(step)
            evaluate = partial(self._evaluator.evaluate, engine, held_out, history)
            whole = not self._identity.source_is_unchanged()
            return changed_scores(evaluate, stored, whole, seed=trainer.step)
        return None

    @contextmanager
    def _engine_at(self, trainer: Trainer, step: int) -> Iterator[Engine]:
        """Lends the trainer's engine, with the weights of a stored step."""
        engine = trainer.pipeline.latest_engine(trainer.state)
        try:
            yield StoredWeights(self._models, self._folder, step).publish_to(engine)
        finally:
            trainer.pipeline.mark_weights_stale(trainer.state)
