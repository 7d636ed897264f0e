"""A run folder: its layout, and whether it holds the run that a command asks for."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from jaxagents.config.recipes import Recipe, build_config, shipped_name
from jaxagents.runs import migration, stored_config
from jaxagents.runs.checkpoints import Checkpoints
from jaxagents.runs.formats import read_stored
from jaxagents.runs.logged import way_of
from jaxagents.runs.storage import entries, storage_at
from jaxagents.support.files import read_lines, write_lines, write_text
from jaxagents.support.progress import say
from jaxagents.types.errors import UserError


class RunFolder:
    def __init__(self, location: epath.PathLike) -> None:
        self._storage = storage_at(location)
        self._storage.fetch("*.json", "*.jsonl", "model/*")
        self.location, self.path = self._storage.location, self._storage.path
        """`path` is always local. For a bucket it is a copy, with no checkpoints."""
        self.config_file = self.path / "config.json"
        self.model = self.path / "model"
        self.usage = self.path / "usage.json"
        self.report = self.path / "report.html"
        self.teacher = self.location / "teacher"
        self.teacher_record = self.path / "teacher.json"
        self.metrics = self.path / "metrics.jsonl"
        self.evals = self.path / "evals.jsonl"
        self.checkpoints = Checkpoints(self.location / "checkpoints", before_save=self.publish)
        self._recipe: str | None = ""

    def episodes(self, step: int) -> Path:
        return self.path / "episodes" / f"{step:06d}.jsonl"

    def eval_items(self, step: int) -> Path:
        return self.path / "evals" / f"{step:06d}.jsonl"

    def eval_trees(self, step: int) -> Path:
        return self.path / "eval_episodes" / f"{step:06d}.jsonl"

    def stored(self) -> dict[str, Any]:
        return read_stored(self.config_file, self.location)

    def config(self, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
        # The mesh is that of the machine which trained. This one may have other devices.
        stored = {key: value for key, value in self.stored()["config"].items() if key != "mesh"}
        return build_config(stored, overrides)

    def step(self, wanted: int | None) -> int:
        """`wanted`, if it has a checkpoint. None stands for the latest."""
        found = self.checkpoints.found()
        steps = [step for step, whole in found.items() if whole]
        if not steps or wanted not in (None, *steps):
            which = "yet" if wanted is None else f"of step {wanted}"
            raise UserError(f"{self.location} has no checkpoint {which}. It has steps {steps}.")
        if wanted is not None:
            return wanted
        if max(found) > steps[-1]:
            say(f"Warning: the checkpoint of step {max(found)} is not whole. Using {steps[-1]}.")
        return steps[-1]

    def config_to_train(self, recipe: Recipe, overrides: Mapping[str, Any] | None) -> ConfigDict:
        """A shipped recipe may change between releases, so a run that it began keeps its config."""
        today, name = build_config(recipe, overrides), shipped_name(recipe)
        if not (self.config_file.exists() and self._has_trained()):
            self._recipe = name
            return today
        stored = self.stored()
        self._recipe = stored["recipe"]
        if name and migration.began_with(stored, name, stored_config.as_stored(today)):
            return stored_config.resumed_config(stored, overrides, name, today)
        return today

    def _has_trained(self) -> bool:
        warmed = self.stored()["config"]["warm_start"]["steps"]
        steps = self.checkpoints.steps()
        return bool(steps and (warmed or steps != [0] or read_lines(self.metrics)))

    def can_resume(self, config: ConfigDict, data_digest: str) -> bool:
        """True if the folder holds this run, and False if it holds no work. Refuses any other."""
        if not self.config_file.exists():
            if any(not path.name.startswith(".") for path in entries(self.location)):
                raise UserError(f"{self.location} is not empty and holds no run. Use a new folder.")
            return False
        stored, took_steps = self.stored(), bool(read_lines(self.metrics))
        steps = self.checkpoints.steps()
        if 0 not in steps and (steps or took_steps):
            raise UserError(f"{self.location} cannot resume: its checkpoint of step 0 is missing.")
        if not steps:
            return False
        changed = [
            f"{key} was {before!r} and is now {now!r}"
            for key, (before, now) in stored_config.differences(stored["config"], config).items()
            if not stored_config.may_change(key)
        ]
        if stored["data_digest"] != data_digest:
            source = stored["config"]["data"]["train"]
            changed.append(f"data.train holds other tasks than {source!r} did")
        if changed and self._has_trained():
            raise UserError(
                f"Cannot resume {self.location}: {'; '.join(changed)}. "
                "Give the same settings again, or use a new folder."
            )
        return not changed

    def clear(self) -> None:
        """Removes what a run left that stopped before it had trained anything."""
        self.checkpoints.clear()
        for name in ("model", "tensorboard"):
            shutil.rmtree(self.path / name, ignore_errors=True)
        self.forget_after(-1)

    def store(self, config: ConfigDict, data_digest: str) -> None:
        stored = {
            "format": migration.FORMAT,
            "recipe": self._recipe,
            "config": stored_config.as_stored(config),
            "data_digest": data_digest,
        }
        write_text(self.config_file, json.dumps(stored, indent=2) + "\n")

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._storage.locked():
            self.fetch_logs()
            if self.config_file.exists():
                self._migrate()
            yield

    def _migrate(self) -> None:
        """Only a trainer rewrites a folder. Whoever else reads it changes nothing."""
        self.stored()  # Refuses what is no run, or a newer one.
        if migration.is_due(self.path):
            if (self.teacher / self.config_file.name).exists():
                with RunFolder(self.teacher).locked():
                    pass  # Taking its lock migrates it.
            migration.rewrite(self.path, self.publish)

    def fetch_logs(self) -> None:
        """Brings all that a report reads to `path`."""
        folders = ("episodes", "evals", "eval_episodes")
        self._storage.fetch("*.json*", *(f"{f}/*.jsonl" for f in folders))

    def publish(self) -> None:
        """Brings what was written in `path` to `location`."""
        self._storage.publish()

    def forget_after(self, step: int) -> None:
        """Drops what was logged after a checkpoint, as those steps will be taken again."""
        for log in (self.metrics, self.evals):
            write_lines(log, [line for line in read_lines(log) if line["step"] <= step])
        for folder in (
            self.episodes(0).parent,
            self.eval_items(0).parent,
            self.eval_trees(0).parent,
        ):
            for file in folder.glob("[0-9]*.jsonl"):
                if file.stem.isdecimal() and int(file.stem) > step:
                    file.unlink()

    def best_steps(self) -> set[int]:
        """The earliest step with the best mean score, for each way that the run was evaluated."""
        lines_of: dict[int, list[dict]] = {}
        for line in read_lines(self.evals):
            lines_of.setdefault(line["step"], []).append(line)
        alike: dict[tuple, list[tuple[float, int]]] = {}
        for step, lines in lines_of.items():
            way = tuple(map(way_of, lines))
            alike.setdefault(way, []).append((-sum(line["score"] for line in lines), step))
        return {min(scores)[1] for scores in alike.values()}
