"""A run folder: its layout, its stored config, and what may change on a resume."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from jaxagents import migration
from jaxagents.config.defaults import SOURCES
from jaxagents.config.functions import IN_MEMORY, reference_to
from jaxagents.config.overrides import flatten, holds_function, is_open, with_defaults
from jaxagents.config.recipes import build_config
from jaxagents.errors import UserError
from jaxagents.files import read_lines, write_lines, write_text
from jaxagents.progress import say
from jaxagents.report.runs import way_of
from jaxagents.rollout.tools import describe
from jaxagents.run.checkpoints import Checkpoints
from jaxagents.run.datasets import stored_source
from jaxagents.run.storage import entries, storage_at
from jaxagents.run_format import read_stored

# These change how long, where or how fast a run goes, but not what it is. Training data may move,
# as it is compared by content.
_MAY_CHANGE = (
    *("steps", "data.train", "data.eval", "data.eval_limit", "model.remat", "learner.pack_tokens"),
    *("rollout.tool_timeout", "rollout.max_excluded", "eval", "checkpoint", "log", "mesh"),
    *("sampler", "model.fused_attention", "rollout.overlap", "token_budget", "backend"),
)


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
        before, now = (dict(flatten(c)) for c in (with_defaults(stored["config"]), _plain(config)))
        changed = [
            f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
            for key in sorted(before.keys() | now.keys())
            if _essence(key, before) != _essence(key, now)
            and not {key, key.partition(".")[0]} & set(_MAY_CHANGE)
            and not re.fullmatch(r"role(s\..+)?\.(url|key_variable)", key)
        ]
        if stored["data_digest"] != data_digest:
            changed.append(f"data.train holds other tasks than {before['data.train']!r} did")
        if changed and (took_steps or steps != [0] or before["warm_start.steps"]):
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
        stored = {"format": migration.FORMAT, "config": _plain(config), "data_digest": data_digest}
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


def _plain(config: ConfigDict) -> Mapping[str, Any]:
    """The config as JSON holds it: functions and data by name."""

    def plain(key: str, value: Any) -> Any:
        if is_open(key):
            return value if _is_json(value) else f"{IN_MEMORY}:{describe(value)}"
        if key in SOURCES or key in ("model.name", "teacher.source"):
            return stored_source(value)
        if key == "tools":
            return [reference_to(tool) for tool in value]
        return reference_to(value) if holds_function(key) else value

    return with_defaults({key: plain(key, value) for key, value in flatten(config.to_dict())})


def _is_json(value: Any) -> bool:
    try:
        return json.loads(json.dumps(value)) == value
    except (TypeError, ValueError):
        return False


def _essence(key: str, config: Mapping[str, Any]) -> Any:
    """A function is the same whichever folder its file has moved to."""
    value: Any = config.get(key)
    if key == "tools":
        return [PurePath(tool).name for tool in value]
    return PurePath(value).name if value and holds_function(key) else value
