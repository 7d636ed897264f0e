"""Reads a run's logs. It needs no JAX, and changes nothing in the folder."""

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


def set_of(line: Mapping[str, Any]) -> tuple:
    """Returns which tasks a line scored and how. Two runs' lines compare only if it is equal."""
    tasks = line["way"].partition("-")[0]
    return tasks, line["tasks"], line["samples"], line["sampled"], line["metric"]


def score_beside(line: Mapping[str, Any], others: Iterable[Mapping[str, Any]]) -> float:
    """Returns a line's score, with its failures worth as little as in any of the `others`."""
    least = min(other["failure_reward"] for other in (line, *others))
    return line["score"] + line["failed_share"] * (least - line["failure_reward"])


def best_line_of(series: Sequence[Mapping[str, Any]]) -> Any:
    """Returns the earliest line with the best score, among lines that have one fingerprint."""
    return max(series, key=lambda line: (score_beside(line, series), -line["step"]))


def best_steps(lines: Sequence[Mapping[str, Any]]) -> set[int]:
    """Returns the best step on the first set, for each series in which that set was scored."""
    firsts = {line["step"]: line for line in reversed(lines)}.values()
    ways = {line["way"] for line in (*firsts, *(line for line in lines if line["picks_best"]))}
    return {best_line_of([line for line in lines if line["way"] == way])["step"] for way in ways}


def called_roles(metrics: Iterable[Mapping[str, Any]]) -> set[str]:
    """Returns the roles that the team has called in the steps with these metrics."""
    names = {name for line in metrics for name in line if name.endswith("/reply_tokens")}
    return {name.removeprefix("roles/").removesuffix("/reply_tokens") for name in names}


def known(lines: Iterable[Mapping[str, Any]], name: str) -> list[float]:
    """Returns a metric's values, from the lines that have one."""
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
    """Holds a run as its logs tell it. Each file is read once, in today's format."""

    path: Path

    @cached_property
    def _stored(self) -> dict[str, Any]:
        return read_stored(self.path / "config.json", self.path)

    @cached_property
    def config(self) -> dict[str, Any]:
        """Returns the stored config, with no secret."""
        return without_secrets(self._stored["config"])

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        """Returns a line for each step."""
        return read_lines(self.path / "metrics.jsonl")

    @cached_property
    def evals(self) -> list[dict[str, Any]]:
        """Returns a line for each evaluation of each set."""
        lines = read_lines(self.path / "evals.jsonl")
        return [updated_evaluation(line, self._stored["config"]) for line in lines]

    @property
    def inputs(self) -> dict[str, Any]:
        """Returns the stored fields of `Inputs`."""
        return self._stored["inputs"]

    def items(self, line: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Returns the result of each task behind a line of `evals`, or none if they are lost."""
        with suppress(UserError, KeyError):
            items = updated_items(read_lines(self.files("evals")[line["step"]]))
            return [item for item in items if item["way"] == line["way"]]
        return []

    @cached_property
    def scores(self) -> dict[str, list[dict[str, Any]]]:
        """Returns each series of `evals` by its fingerprint, in the order of its steps."""
        alike: dict[str, dict[int, dict[str, Any]]] = {}
        for line in self.evals:
            if line.get("score") is not None:
                alike.setdefault(line["way"], {})[line["step"]] = line
        return {way: [lines[step] for step in sorted(lines)] for way, lines in alike.items()}

    @cached_property
    def edits(self) -> list[int]:
        """Returns the steps before which the team's or the reward's code was edited."""
        return [line["step"] for line in self.metrics if line.get("code_changed")]

    def files(self, kind: str) -> dict[int, Path]:
        """Returns the files of `episodes`, `evals` or `eval_episodes`, by step."""
        files = (self.path / kind).glob("*.jsonl")
        return dict(sorted((int(file.stem), file) for file in files if file.stem.isdecimal()))

    @cached_property
    def latest_scores(self) -> dict[tuple, list[dict[str, Any]]]:
        """Returns the present series that reach the last evaluation, by their `set_of`."""
        ways = self.inputs.get("ways")
        present = [lines for way, lines in self.scores.items() if not ways or way in ways]
        end = max((lines[-1]["step"] for lines in present), default=0)
        return {set_of(lines[0]): lines for lines in present if lines[-1]["step"] == end}

    def first_set(self) -> list[dict[str, Any]]:
        """Returns the lines of the set that picks the best step, as it was last scored."""
        if not self.evals:
            raise UserError(
                f"{self.path} has no evaluations, so no step is the best. Set data.eval."
            )
        last = [line for line in self.evals if line["step"] == self.evals[-1]["step"]]
        first = next((line for line in reversed(last) if line["picks_best"]), last[0])
        return self.scores[first["way"]]

    def best_line(self) -> dict[str, Any]:
        """Returns the evaluation of the best step."""
        return best_line_of(self.first_set())

    def evaluation(self, last: bool) -> dict[tuple, float]:
        """Returns the last scores, or those of step 0 that were taken alike."""
        latest = self.latest_scores
        if not last and any(lines[0]["step"] for lines in latest.values()):
            return {}
        return {key: score_beside(lines[-1 if last else 0], lines) for key, lines in latest.items()}

    def total(self, metric: str) -> float:
        """Returns a metric's sum over the steps, with those of the run that trained its teacher."""
        stage_one = read_json(self.path / "teacher.json")
        return sum(known((stage_one, *self.metrics), metric))

    @property
    def compile_seconds(self) -> float | None:
        """Returns the part of `total("time/step")` that went to compiling, if that is known."""
        seconds = compile_seconds(self.metrics)
        teacher = read_json(self.path / "teacher.json")
        return None if seconds is None else seconds + teacher.get("time/compile", 0)

    @property
    def logged_compiling(self) -> bool:
        """Says whether `compile_seconds` was measured throughout, and so is no estimate."""
        starts = (read_json(self.path / "teacher.json"), *self.metrics[:1])
        return all(known([line], "time/compile") for line in starts if "time/step" in line)

    @cached_property
    def unfinished(self) -> str:
        """Says how far the run has come, such as `step 3 of 20`, or nothing once it has ended.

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
        """Returns the most memory that any launch of the run has used."""
        return read_json(self.path / "usage.json").get("peak_gb")


def find_runs(paths: Sequence[Path]) -> list[LoggedRun]:
    """Returns the runs at these paths. Each is a run, or has runs up to two levels below it."""
    runs = []
    for path in paths:
        patterns = ("config.json", "*/config.json", "*/*/config.json")
        configs = next(filter(None, (sorted(path.glob(pattern)) for pattern in patterns)), [])
        if not configs:
            raise UserError(f"{path} is not a run folder, and holds none.")
        runs += [file.parent for file in configs]
    return [LoggedRun(path) for path in dict.fromkeys(runs)]
