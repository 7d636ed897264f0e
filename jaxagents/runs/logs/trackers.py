"""Sends metrics to TensorBoard and W&B. A tracker that fails never stops training."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jaxagents.runs.folder import RunFolder
from jaxagents.runs.logs.board import Board
from jaxagents.support.files import read_lines
from jaxagents.support.progress import say
from jaxagents.support.secrets import masked
from jaxagents.types.errors import UserError

_COLUMNS: list[Any] = ["question", "result", "outcome", "status", "replies"]


def check_trackers(names: Sequence[str]) -> None:
    """Refuses a tracker that is not installed."""
    if "wandb" in names and not find_spec("wandb"):
        raise UserError("The tracker wandb needs an extra. In a clone, run: pip install '.[wandb]'")


class Wandb:
    """Keeps one W&B run for a run folder. It first gets what it lacks of the folder's logs."""

    def __init__(self, folder: RunFolder) -> None:
        import wandb

        stored, home = folder.stored(), Path(os.environ.get("WANDB_DIR") or folder.path)
        earlier = list(home.glob(f"wandb/offline-run-*-{stored['id']}"))
        self._wandb = wandb
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "jaxagents"),
            name=os.environ.get("WANDB_NAME", folder.location.name),
            id=stored["id"],
            resume="allow",
            dir=home,
            config=masked(stored["config"]),
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True),
        )
        # An offline file cannot be continued, so a new one takes the place of the old.
        for old in earlier:
            if self._run.offline and old != Path(self._run.dir).parent:
                shutil.rmtree(old)
        self._first = self._run.step
        lines = [("", line) for line in read_lines(folder.metrics)]
        lines += [(f"eval/{line['dataset']}/", line) for line in read_lines(folder.evals)]
        for prefix, line in sorted(lines, key=lambda pair: pair[1]["step"]):
            self.plot(prefix, line)

    def plot(self, prefix: str, line: Mapping[str, Any]) -> None:
        """Logs the numbers of one line of a log."""
        numbers = {
            prefix + k: v for k, v in line.items() if isinstance(v, int | float) and k != "step"
        }
        self._log(line["step"], numbers)

    def show(self, step: int, trees: Sequence[Mapping[str, Any]]) -> None:
        """Logs a table of some saved trees' episodes."""

        def row(tree: Mapping[str, Any], episode: Mapping[str, Any]) -> list:
            calls = (tree["calls"][index] for index in episode["calls"])
            replies = "\n".join(f"{call['role']}: {call['reply']}" for call in calls)
            return [tree["task"]["question"], *map(episode.get, _COLUMNS[1:-1]), replies]

        rows = [row(tree, episode) for tree in trees for episode in tree["episodes"]]
        self._log(step, {"sample_episodes": self._wandb.Table(columns=_COLUMNS, data=rows)})

    def close(self) -> None:
        """Ends the W&B run."""
        self._run.finish()

    def _log(self, step: int, values: dict[str, Any]) -> None:
        if step >= self._first:  # A step stays open, as its evaluation follows.
            self._first = step
            self._run.log(values, step=step, commit=False)


class Trackers:
    """Passes each line on to the trackers in `log.trackers`, and drops one that fails."""

    def __init__(self, names: Sequence[str], folder: RunFolder, first_step: int) -> None:
        makers = {
            "tensorboard": lambda: Board(folder.path / "tensorboard", first_step),
            "wandb": lambda: Wandb(folder),
        }
        self._open: dict[str, Any] = {name: makers[name] for name in names}
        self._each(lambda make: make(), keep=True)

    def plot(self, prefix: str, line: Mapping[str, Any]) -> None:
        """Logs the numbers of one line, with `prefix` before their names."""
        self._each(lambda tracker: tracker.plot(masked(prefix), line))

    def show(self, step: int, trees: Sequence[Mapping[str, Any]]) -> None:
        """Logs some saved trees, where a tracker can show them."""
        self._each(lambda board: board.show(step, trees) if isinstance(board, Wandb) else None)

    def close(self) -> None:
        """Ends every tracker."""
        self._each(lambda tracker: tracker.close())

    def _each(self, use: Callable[[Any], Any], keep: bool = False) -> None:
        for name, tracker in list(self._open.items()):
            try:
                result = use(tracker)
                self._open[name] = result if keep else tracker
            except Exception as error:
                del self._open[name]
                say(f"Warning: the run goes on without the tracker {name}, which failed: {error}")
