"""A run as its logs tell it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

from jaxagents.runs.formats import read_stored
from jaxagents.runs.migration import updated_evaluation, updated_items
from jaxagents.support.files import read_lines
from jaxagents.support.hub import read_json
from jaxagents.support.secrets import without_secrets
from jaxagents.types.errors import UserError


def way_of(line: Mapping[str, Any]) -> tuple:
    """Two lines of one `evals.jsonl` compare only if this is equal."""
    return (line["way"],) if "way" in line else set_of(line)


def set_of(line: Mapping[str, Any]) -> tuple:
    """Returns which tasks a line scored and how. Two runs' lines compare only if it is equal."""
    tasks = line["way"].partition("-")[0] if "way" in line else line["dataset"]
    return tasks, line["tasks"], line["samples"], line.get("sampled"), line["metric"]


def even_score(line: Mapping[str, Any], lines: Sequence[Mapping[str, Any]]) -> float:
    """A line's score, with its failures worth as little as in any line that it compares with."""
    return score_beside(line, [other for other in lines if way_of(other) == way_of(line)])


def score_beside(line: Mapping[str, Any], others: Iterable[Mapping[str, Any]]) -> float:
    """Returns a line's score, with its failures worth as little as in any of the `others`."""
    least = min(other.get("failure_reward", 0) for other in (line, *others))
    return line["score"] + line.get("failed_share", 0) * (least - line.get("failure_reward", 0))


def best_steps(lines: Sequence[Mapping[str, Any]]) -> set[int]:
    """The earliest step with the best score on the first set, for each way that it was scored."""
    firsts = {line["step"]: line for line in reversed(lines)}.values()
    ways = {way_of(line) for line in (*firsts, *(one for one in lines if one.get("picks_best")))}
    return {
        min((-even_score(line, lines), line["step"]) for line in lines if way_of(line) == way)[1]
        for way in ways
    }


def evaluations_since_best(lines: Sequence[Mapping[str, Any]], way: str) -> int:
    own = [line for line in lines if line.get("way") == way]
    return sum(line["step"] > min(best_steps(own)) for line in own)


def known(lines: Iterable[Mapping[str, Any]], name: str) -> list[float]:
    """A metric's values, from the lines that have one."""
    values = (line.get(name) for line in lines)
    return [value for value in values if value is not None and math.isfinite(value)]


def compile_seconds(metrics: Sequence[Mapping[str, Any]]) -> float | None:
    """Returns how much of these steps' time went to compiling, or None if the logs cannot tell.

    If step 1 did not log `time/compile`, the estimate for it is its time beyond the median step's.
    """
    logged = sum(known(metrics, "time/compile"))
    if not metrics or known(metrics[:1], "time/compile"):
        return logged
    step_seconds = known(metrics, "time/step")
    if len(step_seconds) < 2:
        return None
    return logged + max(step_seconds[0] - median(step_seconds[1:]), 0)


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
        lines = read_lines(self.path / "evals.jsonl")
        return [updated_evaluation(line, self._stored["config"]) for line in lines]

    @property
    def inputs(self) -> dict[str, Any]:
        return self._stored["inputs"]

    def items(self, line: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Returns the result of each task behind a line of `evals`, or none if they are lost."""
        with suppress(UserError, KeyError):
            items = updated_items(read_lines(self.files("evals")[line["step"]]))
            return [item for item in items if item.get("way") == line["way"]]
        return []

    @cached_property
    def scores(self) -> dict[tuple, list[dict[str, Any]]]:
        """The lines of `evals` that compare with each other, in the order of their steps."""
        alike: dict[tuple, dict[int, dict[str, Any]]] = {}
        for line in self.evals:
            if line.get("score") is not None:
                alike.setdefault(way_of(line), {})[line["step"]] = line
        return {way: [lines[step] for step in sorted(lines)] for way, lines in alike.items()}

    @cached_property
    def edits(self) -> list[int]:
        """The steps before which the team's or the reward's code was edited."""
        return [line["step"] for line in self.metrics if line.get("code_changed")]

    def files(self, kind: str) -> dict[int, Path]:
        """The files of `episodes`, `evals` or `eval_episodes`, by step."""
        found = (self.path / kind).glob("*.jsonl")
        return dict(sorted((int(file.stem), file) for file in found if file.stem.isdecimal()))

    @cached_property
    def latest_scores(self) -> dict[tuple, list[dict[str, Any]]]:
        """The lines of the present sets that reach the last evaluation, by what runs compare on."""
        ways = self.inputs.get("ways")
        present = [own for own in self.scores.values() if not ways or own[0].get("way") in ways]
        end = max((lines[-1]["step"] for lines in present), default=0)
        return {set_of(lines[0]): lines for lines in present if lines[-1]["step"] == end}

    def first_set(self) -> list[dict[str, Any]]:
        """The lines of the set that picks the best step, as it was last scored."""
        if not self.evals:
            raise UserError(
                f"{self.path} has no evaluations, so no step is the best. Set data.eval."
            )
        last = [line for line in self.evals if line["step"] == self.evals[-1]["step"]]
        first = next((line for line in reversed(last) if line.get("picks_best")), last[0])
        return self.scores[way_of(first)]

    def best_line(self) -> dict[str, Any]:
        lines = self.first_set()
        return max(lines, key=lambda line: even_score(line, lines))

    def evaluation(self, last: bool) -> dict[tuple, float]:
        """The last scores, or those of step 0 that were taken alike."""
        latest = self.latest_scores
        if not last and any(lines[0]["step"] for lines in latest.values()):
            return {}
        return {key: even_score(lines[-1 if last else 0], lines) for key, lines in latest.items()}

    def total(self, metric: str) -> float:
        """Summed over the steps, and over those of the run that trained its teacher."""
        stage_one = read_json(self.path / "teacher.json")
        return sum(known((stage_one, *self.metrics), metric))

    @property
    def compile_seconds(self) -> float | None:
        """The part of `total("time/step")` that went to compiling, or None if it is unknown."""
        seconds = compile_seconds(self.metrics)
        teacher = read_json(self.path / "teacher.json")
        return None if seconds is None else seconds + teacher.get("time/compile", 0)

    @property
    def logged_compiling(self) -> bool:
        """Whether `compile_seconds` was measured throughout, and so is no estimate."""
        starts = (read_json(self.path / "teacher.json"), *self.metrics[:1])
        return all(known([line], "time/compile") for line in starts if "time/step" in line)

    @cached_property
    def unfinished(self) -> str:
        """How far the run has come, such as `step 3 of 20`, or an empty string once it has ended.

        A run ends at `steps`, at `token_budget` or by `eval.patience`, with a last evaluation.
        """
        step, budget = len(self.metrics), self.config["token_budget"]
        tokens = sum(known(self.metrics, "tokens"))
        if step >= self.config["steps"] or 0 < budget <= tokens or self._has_stalled():
            is_scored = any(line["step"] == step for line in self.evals)
            awaits_score = not is_scored and (self.evals or self.config["data"]["eval"])
            return f"step {step}, before its last evaluation" if awaits_score else ""
        if budget:
            return f"step {step}, with {tokens:,} of {budget:,} tokens"
        return f"step {step} of {self.config['steps']}"

    def _has_stalled(self) -> bool:
        if not (self.config["eval"]["patience"] and self.scores):
            return False
        best_step = self.best_line()["step"]
        since_best = sum(line["step"] > best_step for line in self.first_set())
        return since_best >= self.config["eval"]["patience"]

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
