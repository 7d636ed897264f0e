"""A run as its logs tell it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxagents.runs.formats import read_stored
from jaxagents.support.files import read_lines
from jaxagents.support.hub import read_json
from jaxagents.support.secrets import without_secrets
from jaxagents.types.errors import UserError


def way_of(line: Mapping[str, Any]) -> tuple:
    """Two lines of one `evals.jsonl` compare only if this is equal."""
    return (line["way"],) if "way" in line else _set_of(line)


def _set_of(line: Mapping[str, Any]) -> tuple:
    """Two runs' lines compare if this is equal, though their teams and settings differ."""
    tasks = line["way"].partition("-")[0] if "way" in line else line["dataset"]
    return tasks, line["tasks"], line["samples"], line["metric"]


def even_score(line: Mapping[str, Any], lines: Sequence[Mapping[str, Any]]) -> float:
    """A line's score, with its failures worth as little as in any line that it compares with."""
    least = min(other.get("failure_reward", 0) for other in lines if way_of(other) == way_of(line))
    return line["score"] + line.get("failed_share", 0) * (least - line.get("failure_reward", 0))


def best_steps(lines: Sequence[Mapping[str, Any]]) -> set[int]:
    """The earliest step with the best score on the first set, for each way that it was scored."""
    firsts = {line["step"]: line for line in reversed(lines)}.values()
    ways = {way_of(line) for line in (*firsts, *(one for one in lines if one.get("picks_best")))}
    return {
        min((-even_score(line, lines), line["step"]) for line in lines if way_of(line) == way)[1]
        for way in ways
    }


@dataclass
class LoggedRun:
    path: Path

    @cached_property
    def _stored(self) -> dict[str, Any]:
        return read_stored(self.path / "config.json", self.path)

    @cached_property
    def config(self) -> dict[str, Any]:
        return without_secrets(self._stored["config"])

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
        """The first or the last scores on the run's present evaluation sets."""
        ways = self._stored["inputs"].get("ways")
        lines = [line for line in self.evals if ways is None or line.get("way") in ways]
        step = lines and lines[-1 if last else 0]["step"]
        return {_set_of(line): even_score(line, lines) for line in lines if line["step"] == step}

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
