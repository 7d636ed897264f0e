"""Whether a command asks for the run that its folder holds, and what is stored to tell."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import jax

from jaxagents.models.decoder import Params
from jaxagents.models.weights import checksum
from jaxagents.runs.backups import sound
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.inputs import Inputs, changed_options
from jaxagents.support import hosts
from jaxagents.support.files import read_lines, write_text
from jaxagents.support.progress import say
from jaxagents.training import digests
from jaxagents.training.evaluation import HeldOut
from jaxagents.training.setup import Setup
from jaxagents.types.errors import UserError


def _refuse_run_in_corpus(run: Path, source: Any) -> None:
    """Its report, which shows held-out answers, would become one of the documents."""
    if not (source and isinstance(source, str)):
        return
    run, corpus = run.resolve(), Path(source).expanduser().resolve()
    if run.is_relative_to(corpus) and not any(p[0] == "." for p in run.relative_to(corpus).parts):
        raise UserError(
            f"The run folder lies inside data.corpus ({source}), so the team would search the "
            "run's own files. Keep the two apart."
        )


class Identity:
    def __init__(self, setup: Setup, folder: RunFolder) -> None:
        self._setup, self._folder, self._before = setup, folder, folder.inputs()
        config, team = setup.config, setup.team
        team.date = hosts.share(team.date)[0]
        self.inputs = Inputs(
            digests.tasks_digest(setup.training),
            hosts.patiently(partial(digests.data_digests, config, setup.training)),
            options=team.options,
            date=team.date,
        )
        self._changed = changed_options(self._before, self.inputs)
        if self._before.tasks:
            source = folder.stored()["config"]["data"]["train"]
            self._changed += digests.changed_data(self._before, self.inputs, source, config)

    def add_corpus(self) -> None:
        """Its files may have to be fetched, so this comes after the quick checks."""
        source = self._setup.config.data.corpus
        if not self._folder.has_trained():
            _refuse_run_in_corpus(self._folder.path, source)
        self.inputs.corpus = hosts.patiently(partial(digests.corpus_digests, source))
        self._changed += digests.changed_corpus(self._before, self.inputs)

    def resumes(self) -> bool:
        """False if the folder holds no work. It refuses another run."""
        return self._folder.can_resume(self._setup.config, self._changed)

    def named(self, held_out: HeldOut) -> HeldOut:
        """A set whose folder has been renamed keeps the name that it has in the log."""
        lines, file = read_lines(sound(self._folder.evals)), PurePath(held_out.data.name).name
        for line in lines:
            if line.get("way") == held_out.way and PurePath(line["dataset"]).name == file:
                return replace(held_out, data=replace(held_out.data, name=line["dataset"]))
        return held_out

    def store(self, step: int, start: Mapping[str, Params], held_out: Sequence[HeldOut]) -> None:
        """For a run that goes on after `step`."""
        setup, folder, inputs, before = self._setup, self._folder, self.inputs, self._before
        code = setup.team.fingerprint.digest + setup.method.fingerprint.digest
        inputs.code = before.with_code(code, step + 1)
        if len(inputs.code) > 1 and inputs.code[-1][0] == step + 1:
            say(f"The code of the team, its reward or its rules has changed since step {step}.")
        if step and before.start is not None:
            inputs.start = before.start
        elif isinstance(start[""]["embed"], jax.Array):  # A host that only samples has shapes.
            inputs.start = int(checksum(start))
        inputs.ways = [one.way for one in held_out]
        if hosts.is_first():
            inputs.model = folder.model_digests()
            write_text(folder.questions, json.dumps({"questions": sorted(setup.questions)}))
            folder.store(setup.config, inputs)
