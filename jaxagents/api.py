"""The entry points of the Python API."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

from jaxagents.config.functions import refuse_while_importing
from jaxagents.config.recipes import Recipe
from jaxagents.run.folder import RunFolder
from jaxagents.run.loop import OnStep, Run
from jaxagents.run.trained import TrainedTeam


def train(
    recipe: Recipe,
    workdir: str | PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    on_step: OnStep | None = None,
) -> TrainedTeam:
    """Trains a team, or resumes if `workdir` holds this run.

    Args:
        recipe: A name such as "mhgpo:demo", a path to a recipe, or a config of your own. A run
            that a name began goes on with its stored config, even if that recipe has changed.
        workdir: The run folder.
        overrides: Config values by dotted key, such as `{"steps": 10, "model.name": "..."}`.
        on_step: Called with each step's metrics.
    """
    refuse_while_importing()
    folder = RunFolder(fspath(workdir))
    config = folder.config_to_train(recipe, overrides)
    Run(config, folder).train(on_step)
    folder = RunFolder(fspath(workdir))  # Opened anew, for what the first host put in a bucket.
    return TrainedTeam(config, folder, folder.step(None))


def load(
    workdir: str | PathLike, overrides: Mapping[str, Any] | None = None, *, step: int | None = None
) -> TrainedTeam:
    """A run's team at `step`, by default its latest checkpoint. Step 0 is the starting model.

    This imports the team that the run's config names, so load only runs that you trust.
    """
    folder = RunFolder(fspath(workdir))
    return TrainedTeam(folder.config(overrides), folder, folder.step(step))
