"""Whether a command asks for the run that its folder holds, and what is stored to tell."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import jax

from jaxagents.data.seen import SeenQuestions
from jaxagents.distributed import hosts
from jaxagents.models.decoder import Params
from jaxagents.models.weights import checksum
from jaxagents.runs.backups import sound, spare_of
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.inputs import Inputs, changed_options
from jaxagents.runs.migration import counts_every_episode
from jaxagents.runs.retention import is_regular
from jaxagents.runs.stored_config import differences
from jaxagents.support.files import read_lines
from jaxagents.support.progress import say
from jaxagents.training import digests
from jaxagents.training.evaluation import HeldOut, decides_a_score
from jaxagents.training.questions import write_seen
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
    """Compares a command's config, data and code with those that its folder has stored."""

    def __init__(self, setup: Setup, folder: RunFolder) -> None:
        self._setup, self._folder, self._before = setup, folder, folder.inputs()
        config, team = setup.config, setup.team
        team.date = hosts.all_gather(team.date)[0]
        self.inputs = Inputs(
            digests.tasks_digest(setup.training),
            hosts.with_heartbeat(partial(digests.data_digests, config, setup.training)),
            options=team.options,
            date=team.date,
            reward=team.reward_digest,
        )
        self._code = team.source_digest + setup.method.source_digest
        self._changed = changed_options(self._before, self.inputs)
        if self._before.tasks:
            source = folder.stored()["config"]["data"]["train"]
            self._changed += digests.changed_data(self._before, self.inputs, source, config)

    def add_corpus(self) -> None:
        """Its files may have to be fetched, so this comes after the quick checks."""
        source = self._setup.config.data.corpus
        if not self._folder.has_trained():
            _refuse_run_in_corpus(self._folder.path, source)
        self.inputs.corpus = hosts.with_heartbeat(partial(digests.corpus_digests, source))
        self._changed += digests.changed_corpus(self._before, self.inputs)

    def resumes(self) -> bool:
        """False if the folder holds no work. It refuses another run."""
        return self._folder.can_resume(self._setup.config, self._changed)

    def source_is_unchanged(self) -> bool:
        """Returns whether the run is known to have last run with today's source files."""
        return bool(self._before.code) and self._before.code[-1][1] == self._code

    def continued(self, held_out: HeldOut) -> HeldOut:
        """Returns a set with the `way` and the name under which the run last logged its scores.

        It keeps that name even if its folder has been renamed.
        """
        lines = [line for line in read_lines(sound(self._folder.evals)) if "way" in line]
        way = self._logged_way(held_out.way, lines)
        names = [line["dataset"] for line in lines if line["way"] == way]
        file = PurePath(held_out.data.name).name
        name = next((name for name in names if PurePath(name).name == file), held_out.data.name)
        return replace(held_out, way=way, data=replace(held_out.data, name=name))

    def _logged_way(self, way: str, lines: Sequence[Mapping[str, Any]]) -> str:
        starts = [line["way"] for line in lines if line["step"] == 0]
        if renewed := [logged for logged in starts if logged.startswith(way)]:
            return renewed[-1]
        # Another release may have had another digest for the same settings.
        changed = differences(self._folder.stored()["config"], self._setup.config)
        if any(map(decides_a_score, changed)):
            return way
        for logged in self._before.ways:
            has_same_tasks = logged.partition("-")[0] == way.partition("-")[0]
            own_lines = (line for line in lines if line["way"] == logged)
            if has_same_tasks and all(map(counts_every_episode, own_lines)):
                return logged
        return way

    def store(
        self,
        step: int,
        start: Mapping[str, Params],
        held_out: Sequence[HeldOut],
        seen: SeenQuestions,
    ) -> None:
        """Writes the config and the inputs of a run that goes on after `step`."""
        folder, inputs, before = self._folder, self.inputs, self._before
        inputs.code = before.with_code(self._code, step + 1)
        if len(inputs.code) > 1 and inputs.code[-1][0] == step + 1:
            say(f"A file of the team, its reward or its rules has changed since step {step}.")
        if step and before.start is not None:
            inputs.start = before.start
        elif isinstance(start[""]["embed"], jax.Array):  # A host that only samples has shapes.
            inputs.start = int(checksum(start))
        if hosts.is_first():
            inputs.once_regular = self._once_regular()
            inputs.model = folder.model_digests()
            write_seen(folder.questions, seen)
            write_seen(spare_of(folder.questions), seen)
        self.store_ways(held_out)

    def _once_regular(self) -> list[int]:
        """Returns the saved steps that were regular under an earlier config, and are not today.

        Another `checkpoint.every` must not turn earlier checkpoints into ones to delete.
        """
        before, now = self._folder.stored()["config"], self._setup.config
        steps = (step for step in self._folder.checkpoints.steps() if step)
        kept = (s for s in steps if s in self._before.once_regular or is_regular(s, before))
        return [step for step in kept if not is_regular(step, now)]

    def store_ways(self, held_out: Sequence[HeldOut]) -> None:
        """Notes which series of scores are the run's present ones."""
        self.inputs.ways = [one.way for one in held_out]
        if hosts.is_first():
            self._folder.store(self._setup.config, self.inputs)
