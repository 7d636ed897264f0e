"""Orbax checkpoints. A step's folder gets its name only once it is whole."""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from jaxagents.errors import UserError
from jaxagents.learning.optimizer import TrainState
from jaxagents.model.decoder import Params
from jaxagents.run.files import building

_WEIGHTS, _OPTIMIZER = "weights", "optimizer"


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()

    def steps(self) -> list[int]:
        """The steps that can be restored. Step 0, the starting model, has no optimizer state."""
        named = (path for path in self._folder.glob("*") if path.name.isdecimal())
        return sorted(int(path.name) for path in named if self._is_whole(path))

    def _is_whole(self, path: Path) -> bool:
        # Checked as well as the name, since a copy between machines can also stop halfway.
        items = [_WEIGHTS] if path.name == "0" else [_WEIGHTS, _OPTIMIZER]
        return all((path / item / "_CHECKPOINT_METADATA").is_file() for item in items)

    def save(self, step: int, state: TrainState) -> None:
        shutil.rmtree(self._folder / str(step), ignore_errors=True)
        with building(self._folder / str(step)) as draft, ocp.StandardCheckpointer() as orbax:
            orbax.save(draft / _WEIGHTS, state.params)
            if step:
                orbax.save(draft / _OPTIMIZER, state.optimizer._asdict())

    def weights(self, step: int, layout: Params) -> Params:
        if step not in (steps := self.steps()):
            raise UserError(f"The run has no checkpoint of step {step}. It has: {steps}.")
        return self._restore(step, _WEIGHTS, layout)

    def optimizer(self, step: int, layout: Any) -> Any:
        return type(layout)(**self._restore(step, _OPTIMIZER, layout._asdict()))

    def _restore(self, step: int, item: str, layout: Any) -> Any:
        try:
            with ocp.StandardCheckpointer() as orbax:
                return orbax.restore(self._folder / str(step) / item, layout)
        except Exception as error:
            raise UserError(
                f"Cannot read the checkpoint {self._folder / str(step)}. Move it away to use an "
                f"earlier one. The cause: {str(error)[:300]}"
            ) from error

    def prune(self, keep: Collection[int]) -> None:
        """Deletes other steps, and the drafts that a crash left."""
        for step in set(self.steps()) - set(keep):
            (self._folder / str(step)).rename(self._folder / f".{step}.deleted")
        for draft in self._folder.glob(".[0-9]*"):
            shutil.rmtree(draft)
