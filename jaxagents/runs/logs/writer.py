"""Writes all that a run stores besides its checkpoints. Only the first host has a log."""

import json
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxagents.credit.rules import Credit
from jaxagents.runs.backups import back_up
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.logs import signs
from jaxagents.runs.logs.reader import LoggedRun, best_steps
from jaxagents.runs.logs.records import secrets_of_tools, tree_record
from jaxagents.runs.logs.scores import Evaluation, paired_gain
from jaxagents.runs.logs.trackers import Trackers
from jaxagents.runs.logs.usage import peak_gb
from jaxagents.runs.migration import updated_items
from jaxagents.runs.report.page import report_file, write_report
from jaxagents.runs.retention import is_due, latest_to_keep
from jaxagents.support.files import append_line, read_lines, write_lines, write_text
from jaxagents.support.hub import read_json
from jaxagents.support.progress import say
from jaxagents.support.secrets import masked
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Call, Tree

_REPORT_EVERY_SECONDS = 60


class Log:
    """Writes a run's metrics, evaluations, saved trees and report, and warns of bad signs."""

    def __init__(
        self,
        config: ConfigDict,
        folder: RunFolder,
        vocabulary_of: Callable[[str], Vocabulary],
        done: int,
    ) -> None:
        """Sets aside what was logged after step `done`, as those steps will be taken again."""
        self._config, self._folder, self._vocabulary_of = config, folder, vocabulary_of
        folder.forget_after(done)
        self._reported = time.monotonic()
        self._trackers = Trackers(config.log.trackers, folder, done + 1)
        taken = read_lines(folder.metrics)
        self._early, self._late = taken[: signs.STEPS], taken[-signs.STEPS :]
        self._warned: set[str] = set()
        self._suspected: Collection[str] = ()

    def step(
        self, trees: Sequence[Tree], credits: Mapping[Call, Credit], metrics: Mapping[str, Any]
    ) -> None:
        """Logs one step's metrics, and some of its trees if that is due."""
        config, step = self._config, metrics["step"]
        append_line(self._folder.metrics, metrics)
        self._trackers.plot("", metrics)
        self._early = [*self._early, dict(metrics)][: signs.STEPS]
        self._late = [*self._late, dict(metrics)][-signs.STEPS :]
        self._warn(signs.of_roles(self._early, self._late))
        if metrics["non_finite_updates"]:
            say(f"Step {step}: the gradient was not finite, and was not applied.")
        if config.log.episodes_every and (step == 1 or is_due(step, config.log.episodes_every)):
            shown = trees[: config.log.trees]
            records = [tree_record(tree, credits, self._vocabulary_of) for tree in shown]
            write_lines(self._folder.step_file("episodes", step), records)
            self._trackers.show(step, records)
        if time.monotonic() - self._reported > _REPORT_EVERY_SECONDS:
            try:
                self._report()
            except (OSError, UserError) as error:  # A lasting fault stops the next save.
                say(f"Warning: the report was not refreshed. {error}")

    def items(self, step: int, way: str, tasks: int) -> list[dict[str, Any]]:
        """Returns a step's items in one series, or none unless all its `tasks` are logged."""
        lines = self._folder.evaluations()
        is_logged = any((line["step"], line["way"]) == (step, way) for line in lines)
        items = [item for item in self._items(step) if item["way"] == way]
        return items if is_logged and len(items) >= tasks else []

    def _items(self, step: int) -> list[dict[str, Any]]:
        return updated_items(_readable(self._folder.step_file("evals", step)))

    def evaluation(self, step: int, evaluations: Sequence[Evaluation], first_way: str) -> None:
        """Logs a step's evaluations. `first_way` is the series of the set that picks the best."""
        folder, ways = self._folder, {done.summary["way"] for done in evaluations}
        before = self._items(0) if step else []

        def is_replaced(line: Mapping[str, Any]) -> bool:
            return line.get("step", step) == step and line.get("way") in ways

        lines = [line for line in read_lines(folder.evals) if not is_replaced(line)]
        items, trees = [], []
        for done in evaluations:
            way = done.summary["way"]
            secrets = secrets_of_tools(done.trees)
            line = {
                "step": step,
                **masked(done.summary, secrets),
                **paired_gain(done.items, before),
            }
            lines.append(line | {"picks_best": way == first_way})
            items += masked(done.items, secrets)
            shown = done.trees[:: line["samples"]][: self._config.log.trees]
            trees += [tree_record(tree, {}, self._vocabulary_of) | {"way": way} for tree in shown]
            self._trackers.plot(f"eval/{line['dataset']}/", line)
            say(_scores(line))
        write_lines(folder.evals, sorted(lines, key=lambda line: line["step"]))
        # The items are written last, as they mark the evaluation as done.
        for kind, new in (("eval_episodes", trees), ("evals", items)):
            file = folder.step_file(kind, step)
            write_lines(file, [line for line in _readable(file) if not is_replaced(line)] + new)
        suspected = signs.warnings_so_far(LoggedRun(folder.path), step)
        # A team may pass through partial credit on its way up, so a sign must show twice.
        is_last = step >= self._config.steps or not self._config.eval.every
        self._warn(sign for sign in suspected.items() if is_last or sign[0] in self._suspected)
        self._suspected = suspected.keys()

    def _warn(self, warnings: Iterable[tuple[str, str]]) -> None:
        for key, text in warnings:
            if key not in self._warned:
                self._warned.add(key)
                say(f"Warning: {text}")

    def prune(self) -> None:
        """Deletes the checkpoints that are neither the start, a best step nor among the latest."""
        folder = self._folder
        back_up(folder.path)
        folder.publish()  # A resumed run must know the best step as this one does.
        if steps := folder.checkpoints.steps():
            folder.warm_start.rmtree(missing_ok=True)
        latest = latest_to_keep(steps, self._config, folder.inputs().once_regular)
        folder.checkpoints.prune(keep={0, *best_steps(folder.evaluations()), *latest})

    def close(self) -> None:
        """Ends the trackers, notes the peak of memory, and writes the last report."""
        try:
            self._trackers.close()
            peak = peak_gb()
            with suppress(UserError):
                peak = max(peak, read_json(self._folder.usage).get("peak_gb", 0))
            write_text(self._folder.usage, json.dumps({"peak_gb": peak}))
            self._report()
            say(f"Report: {self._folder.location / report_file(self._folder.path).name}")
        except (OSError, UserError) as error:
            say(f"The report was not written. {error}")

    def _report(self) -> None:
        self._reported = time.monotonic()
        write_report([self._folder.path], report_file(self._folder.path))
        self._folder.publish()


def _readable(file: Path) -> list[dict[str, Any]]:
    """Returns a file's lines. A damaged one has none, so that its evaluation is made again."""
    with suppress(UserError):
        return read_lines(file)
    return []


def _scores(line: Mapping[str, Any]) -> str:
    text = f"Step {line['step']}, {line['dataset']}: {line['metric']} "
    text += f"{line['score']:.3f} ± {line['score_se']:.3f}"
    if "gain" in line:
        text += f" ({line['gain']:+.3f} ± {line['gain_se']:.3f} since step 0)"
    if line["left_out"]:
        text += f", without {line['left_out']} questions that are in the training data"
    if line["left_out"] is None:
        text += ", perhaps with questions that are in the training data"
    if line["seen"]:
        text += ", on training questions"
    if line["excluded"]:
        text += f"; {line['excluded']} episodes were lost to outages, and count as failed"
    if line["trimmed"]:
        text += f"; {line['trimmed']} prompts were trimmed"
    return text
