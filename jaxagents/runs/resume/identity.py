"""Compares a command's config, data and code with those that its run folder has stored."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxagents.config.schema import CHANGES_SCORES, MAY_CHANGE, has_trait
from jaxagents.distributed import hosts
from jaxagents.models.decoder import Params
from jaxagents.models.weights import checksum
from jaxagents.runs import migration
from jaxagents.runs.backups import backup_of, intact
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.inputs import Inputs
from jaxagents.runs.resume import digests
from jaxagents.runs.retention import is_regular
from jaxagents.runs.storage import entries
from jaxagents.runs.stored_config import differences
from jaxagents.support.files import read_lines
from jaxagents.support.progress import say
from jaxagents.support.secrets import could_be, without_secrets
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Task


class Identity:
    """Tells whether a command asks for the run that its folder holds, and stores what that takes.

    Args:
        folder: The run folder, which may be empty.
        config: The config to train with.
        header: What `config.json` says of the run besides its config and its inputs.
        inputs: What is known of today's inputs. The digests of the data are added to them.
        task_sets: The tasks of each training set.
        code: A digest of the files that define the team, its reward and its rules.
    """

    def __init__(
        self,
        folder: RunFolder,
        config: ConfigDict,
        header: Mapping[str, Any],
        inputs: Inputs,
        task_sets: Sequence[Sequence[Task]],
        code: str,
    ) -> None:
        self._folder, self._config, self._header, self._code = folder, config, header, code
        self._before = folder.inputs()
        data = hosts.with_heartbeat(partial(digests.data_digests, config, task_sets))
        self.inputs = replace(inputs, tasks=digests.tasks_digest(task_sets), data=data)
        self._changes = _changed_options(self._before, self.inputs)
        if self._before.tasks:
            source = folder.stored()["config"]["data"]["train"]
            self._changes += digests.changed_data(self._before, self.inputs, source, config)

    def add_corpus(self) -> None:
        """Compares the corpus too. Its files may have to be fetched, so this is a later step."""
        source = self._config.data.corpus
        if not self._folder.has_trained():
            _refuse_run_in_corpus(self._folder.path, source)
        self.inputs.corpus = hosts.with_heartbeat(partial(digests.corpus_digests, source))
        self._changes += digests.changed_corpus(self._before, self.inputs)

    def resumes(self) -> bool:
        """Returns True if the folder holds this run, and False if it holds no work.

        It refuses a folder that holds another run, or anything else.
        """
        folder, config = self._folder, self._config
        if not (folder.config_file.exists() or backup_of(folder.config_file).exists()):
            if any(not path.name.startswith(".") for path in entries(folder.location)):
                raise UserError(
                    f"{folder.location} is not empty, and has no config.json. Use a new folder."
                )
            return False
        stored = folder.stored()
        if not folder.checkpoints.steps():
            if read_lines(folder.metrics):
                raise UserError(
                    f"{folder.location} cannot resume: checkpoints/ is missing or empty. "
                    "Put it back, or use a new folder."
                )
            return False
        # A corpus whose files are known is compared by them, so it may move.
        may_move = "data.corpus" if folder.inputs().corpus and config.data.corpus else None
        changes = [
            f"{key} was {before!r} and is now {now!r}"
            for key, (before, now) in differences(stored["config"], config).items()
            if not (has_trait(key, MAY_CHANGE) or key == may_move)
        ]
        changes += self._changes
        if changes and folder.has_trained():
            raise UserError(
                f"Cannot resume {folder.location}: {'; '.join(changes)}. "
                "Give the same settings again, or use a new folder."
            )
        return not changes

    def source_is_unchanged(self) -> bool:
        """Returns whether the run is known to have last run with today's source files."""
        return bool(self._before.code) and self._before.code[-1][1] == self._code

    def logged_series(self, fingerprint: str, name: str) -> tuple[str, str]:
        """Returns the fingerprint and the name under which the run last logged a set's scores.

        A set keeps that name even if its folder has been renamed.
        """
        lines = self._folder.evaluations()
        fingerprint = self._logged_fingerprint(fingerprint, lines)
        names = (line["dataset"] for line in lines if line["way"] == fingerprint)
        same_file = (logged for logged in names if PurePath(logged).name == PurePath(name).name)
        return fingerprint, next(same_file, name)

    def _logged_fingerprint(self, fingerprint: str, lines: Sequence[Mapping[str, Any]]) -> str:
        starts = [line["way"] for line in lines if line["step"] == 0]
        if renewed := [logged for logged in starts if logged.startswith(fingerprint)]:
            return renewed[-1]
        # Another release may have had another digest for the same settings.
        changed = differences(self._folder.stored()["config"], self._config)
        if any(has_trait(key, CHANGES_SCORES) for key in changed):
            return fingerprint
        for logged in self._before.ways:
            has_same_tasks = logged.partition("-")[0] == fingerprint.partition("-")[0]
            if has_same_tasks and migration.may_go_on(logged, intact(self._folder.evals)):
                return logged
        return fingerprint

    def store_launch(self, step: int, starts: Mapping[str, Params], series: list[str]) -> None:
        """Stores the config and the inputs of a run that goes on after `step`."""
        inputs, before = self.inputs, self._before
        inputs.code = before.with_code(self._code, step + 1)
        if len(inputs.code) > 1 and inputs.code[-1][0] == step + 1:
            say(f"A file of the team, its reward or its rules has changed since step {step}.")
        if step and before.start is not None:
            inputs.start = before.start
        elif isinstance(jax.tree.leaves(starts)[0], jax.Array):  # A host that samples has shapes.
            inputs.start = int(checksum(starts))
        if hosts.is_first():
            inputs.once_regular = self._once_regular()
            inputs.model = self._folder.model_digests()
        self.store(series)

    def _once_regular(self) -> list[int]:
        """Returns the saved steps that were regular under an earlier config, and are not today.

        Another `checkpoint.every` must not turn earlier checkpoints into ones to delete.
        """
        before = self._folder.stored()["config"]
        steps = (step for step in self._folder.checkpoints.steps() if step)
        kept = (s for s in steps if s in self._before.once_regular or is_regular(s, before))
        return [step for step in kept if not is_regular(step, self._config)]

    def store(self, series: Sequence[str] = ()) -> None:
        """Writes `config.json`. `series` are the fingerprints of the run's present evaluations."""
        self.inputs.ways = list(series)
        if hosts.is_first():
            self._folder.store(self._config, self._header, self.inputs)


def _changed_options(before: Inputs, now: Inputs) -> list[str]:
    return [
        f"the option {name} of {function} was {value!r} and is now {options[name]!r}"
        for function, options in now.options.items()
        for name, value in without_secrets(before.options.get(function, {})).items()
        if not could_be(value, options.get(name, value))
    ]


def _refuse_run_in_corpus(run: Path, source: Any) -> None:
    """Refuses a run whose report, which shows held-out answers, would become a document."""
    if not (source and isinstance(source, str)):
        return
    run, corpus = run.resolve(), Path(source).expanduser().resolve()
    if run.is_relative_to(corpus) and not any(p[0] == "." for p in run.relative_to(corpus).parts):
        raise UserError(
            f"The run folder lies inside data.corpus ({source}), so the team would search the "
            "run's own files. Keep the two apart."
        )
