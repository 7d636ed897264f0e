"""A run as its logs tell it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxagents.runs.formats import read_stored
from jaxagents.support.files import read_lines
from jaxagents.support.hub import read_json
from jaxagents.types.errors import UserError


def way_of(line: Mapping[str, Any]) -> tuple:
    """Two lines of `evals.jsonl` compare only if this is equal."""
    return line["dataset"], line["tasks"], line["samples"], line["metric"]


@dataclass
class LoggedRun:
    path: Path

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_stored(self.path / "config.json", self.path)["config"]

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        return read_lines(self.path / "metrics.jsonl")

    @cached_property
    def evals(self) -> list[dict[str, Any]]:
        return read_lines(self.path / "evals.jsonl")

    def files(self, kind: str) -> dict[int, Path]:
        """The files of `episodes`, `evals` or `eval_episodes`, by step."""
        found = (self.path / kind).glob("*.jsonl")
        return dict(sorted((int(file.stem), file) for file in found if file.stem.isdecimal()))

    def evaluation(self, last: bool) -> dict[tuple, float]:
        """The first or the last scores, by how each was taken."""
        step = self.evals and self.evals[-1 if last else 0]["step"]
        return {way_of(line): line["score"] for line in self.evals if line["step"] == step}

    def total(self, metric: str) -> float:
        """Summed over the steps, and over those of the run that trained its teacher."""
        stage_one = read_json(self.path / "teacher.json")
        return sum(line.get(metric, 0) for line in (stage_one, *self.metrics))

    @property
    def peak_gb(self) -> float | None:
        return read_json(self.path / "usage.json").get("peak_gb")


def find_runs(paths: Sequence[Path]) -> list[LoggedRun]:
    """Each path is a run, or a folder with runs up to two levels below it."""
    runs = []
    for path in paths:
        patterns = ("config.json", "*/config.json", "*/*/config.json")
        found = next(filter(None, (sorted(path.glob(pattern)) for pattern in patterns)), [])
        if not found:
            raise UserError(f"{path} is not a run folder, and holds none.")
        runs += [file.parent for file in found]
    return [LoggedRun(path) for path in dict.fromkeys(runs)]
