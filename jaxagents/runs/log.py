"""What a run writes besides its checkpoints. Only the first host has a log."""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ml_collections import ConfigDict

from jaxagents.credit.rules import Credit
from jaxagents.runs.board import Board
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.logged import way_of
from jaxagents.runs.records import tree_record
from jaxagents.runs.report.page import write_report
from jaxagents.runs.scores import Evaluation, paired_gain
from jaxagents.runs.usage import peak_gb
from jaxagents.support.files import append_line, read_lines, write_lines, write_text
from jaxagents.support.hub import read_json
from jaxagents.support.progress import say
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Call, Tree

_REPORT_EVERY_SECONDS = 60


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class Log:
    def __init__(
        self, config: ConfigDict, folder: RunFolder, vocabulary: Vocabulary, done: int
    ) -> None:
        """Drops what was logged after step `done`, as those steps will be taken again."""
        self._config, self._folder, self._vocabulary = config, folder, vocabulary
        folder.forget_after(done)
        self._reported = time.monotonic()
        self._board = Board(folder.path / "tensorboard", done + 1)

    def step(
        self, trees: Sequence[Tree], credits: Mapping[Call, Credit], metrics: Mapping[str, Any]
    ) -> None:
        config, step = self._config, metrics["step"]
        append_line(self._folder.metrics, metrics)
        self._board.plot("", metrics)
        if metrics["non_finite_updates"]:
            say(f"Step {step}: the gradient was not finite, and was not applied.")
        if config.log.episodes_every and (step == 1 or is_due(step, config.log.episodes_every)):
            shown = trees[: config.log.trees]
            records = [tree_record(tree, credits, self._vocabulary) for tree in shown]
            write_lines(self._folder.episodes(step), records)
        if time.monotonic() - self._reported > _REPORT_EVERY_SECONDS:
            try:
                self._report()
            except (OSError, UserError) as error:  # A lasting fault stops the next save.
                say(f"Warning: the report was not refreshed. {error}")

    def evaluation(self, step: int, evaluations: Sequence[Evaluation]) -> None:
        folder = self._folder
        before = read_lines(folder.eval_items(0)) if step else []
        lines = [line for line in read_lines(folder.evals) if line["step"] != step]
        for done in evaluations:
            alike = any(
                line["step"] == 0 and way_of(line) == way_of(done.summary) for line in lines
            )
            gain = paired_gain(done.items, before) if alike else {}
            lines.append({"step": step, **done.summary, **gain})
            self._board.plot(f"eval/{done.summary['dataset']}/", lines[-1])
            say(_scores(lines[-1]))
        write_lines(folder.evals, lines)
        shown = [tree for done in evaluations for tree in done.trees[: self._config.log.trees]]
        write_lines(folder.eval_trees(step), (tree_record(t, {}, self._vocabulary) for t in shown))
        # Written last, as it marks the evaluation as done.
        write_lines(folder.eval_items(step), (item for done in evaluations for item in done.items))

    def prune(self) -> None:
        folder = self._folder
        folder.publish()  # A resumed run must know the best step as this one does.
        latest = folder.checkpoints.steps()[-self._config.checkpoint.keep :]
        folder.checkpoints.prune(keep={0, *folder.best_steps(), *latest})

    def close(self) -> None:
        # If the disk is full, the error that stopped the run says more than one from here.
        with suppress(OSError, UserError):
            self._board.close()
            peak = max(peak_gb(), read_json(self._folder.usage).get("peak_gb", 0))
            write_text(self._folder.usage, json.dumps({"peak_gb": peak}))
            self._report()
            say(f"Report: {self._folder.location / self._folder.report.name}")

    def _report(self) -> None:
        self._reported = time.monotonic()
        write_report([self._folder.path], self._folder.report)
        self._folder.publish()


def _scores(line: Mapping[str, Any]) -> str:
    text = f"Step {line['step']}, {line['dataset']}: {line['metric']} "
    text += f"{line['score']:.3f} ± {line['score_se']:.3f}"
    if "gain" in line:
        text += f" ({line['gain']:+.3f} ± {line['gain_se']:.3f} since step 0)"
    return text
