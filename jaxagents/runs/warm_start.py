"""A warm start's log, and the checkpoints that it keeps until the run has its step 0."""

from collections.abc import Mapping
from typing import Any

from jaxagents.distributed import hosts
from jaxagents.learning.optimizer import TrainState
from jaxagents.runs.checkpoints import Checkpoints, Damaged
from jaxagents.runs.folder import RunFolder
from jaxagents.support.files import append_line, read_lines, write_lines
from jaxagents.support.progress import say

_NAME = "model"


class WarmStartFolder:
    def __init__(self, folder: RunFolder, model: str, digest: str) -> None:
        """A warm start with other settings or examples has another `digest`, and begins anew."""
        self._log, self._model = folder.warm_start_log, model
        self.checkpoints = Checkpoints(folder.warm_start / digest, before_save=folder.publish)

    def resume(self, layout: TrainState) -> tuple[int, TrainState | None]:
        done, state = 0, None
        for step in reversed(self.checkpoints.steps()):
            try:
                done, state = step, self.checkpoints.state(step, _NAME, layout)
            except Damaged:
                continue
            say(f"Resuming the warm start from step {step}.")
            break
        if not done and any(line["model"] == self._model for line in read_lines(self._log)):
            say("The warm start begins anew, as it has no checkpoint with today's settings.")
        if hosts.is_first():
            lines = read_lines(self._log)
            own = (line for line in lines if line["model"] == self._model)
            others = [line for line in lines if line["model"] != self._model]
            write_lines(self._log, others + [line for line in own if done and line["step"] <= done])
        return done, state

    def log(self, line: Mapping[str, Any]) -> None:
        if hosts.is_first():
            append_line(self._log, {**line, "model": self._model})

    def save(self, step: int, state: TrainState) -> None:
        self.checkpoints.wait()
        if hosts.is_first():
            self.checkpoints.prune(keep=self.checkpoints.steps()[-1:])
        self.checkpoints.save(step, {_NAME: state})
