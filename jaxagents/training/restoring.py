"""Gives a trainer its run's latest sound checkpoint. What is damaged is set aside, not deleted."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax

from jaxagents.config.roles import CRITIC, earlier_weights
from jaxagents.distributed import hosts
from jaxagents.learning.optimizer import TrainState
from jaxagents.models.decoder import Params
from jaxagents.models.weights import checksum
from jaxagents.runs.checkpoints import Damaged
from jaxagents.runs.folder import RunFolder
from jaxagents.support.progress import say
from jaxagents.training.model import Models, find_models
from jaxagents.training.pipeline import Weights
from jaxagents.training.trainer import Trainer
from jaxagents.training.warm_start import starting_weights
from jaxagents.types.errors import UserError

T = TypeVar("T")


def latest_states(
    folder: RunFolder, trainer: Trainer, models: Models
) -> tuple[int, dict[str, TrainState], list[Weights]]:
    """The step, its states, and what else samples: its lag's weights, and then any snapshots."""
    checkpoints, layouts = folder.checkpoints, trainer.state_layouts()

    def read(step: int) -> tuple[dict[str, TrainState], list[Weights]]:
        states = {name: checkpoints.state(step, name, layout) for name, layout in layouts.items()}
        policies = {name: layouts[name].params for name in layouts if name != CRITIC}
        snapshots = {name: policies[of] for name, of in earlier_weights(models.config).items()}
        older = checkpoints.older(
            step, trainer.pipeline.lag, policies | snapshots, models.main.dtype
        )
        own = jax.tree.map(lambda leaf: leaf.update(dtype=models.main.dtype), snapshots)
        return states, [*older, {name: checkpoints.weights(step, name, own[name]) for name in own}]

    for step in reversed([step for step in checkpoints.steps() if step]):
        if CRITIC in layouts and not checkpoints.holds(step, CRITIC):
            raise UserError(
                f"The critic of step {step} has been deleted, and training needs it. Put "
                f"{folder.location}/checkpoints/{step}/critic back, or use a new folder."
            )
        if found := _on_every_host(partial(read, step)):
            return step, *found
        _set_aside(folder, step)
    return 0, {}, []


def start_weights(folder: RunFolder, trainer: Trainer, models: Models) -> dict[str, Params]:
    """Damaged ones are made again, if the model and the warm start still give the same."""

    def read() -> dict[str, Params]:
        return {k: folder.checkpoints.start(k, m.layout(m.start_dtype)) for k, m in models.items()}

    if start := _on_every_host(read):
        return start
    problem = f"{folder.location}/checkpoints/0 is damaged, and cannot be rebuilt"
    way_out = "Restore it from a copy, or export a later step and train that in a new folder."
    try:
        sources = Models(find_models(models.config), models.config, trainer.needs)
        start = {key: starting_weights(one, trainer.rollout_config) for key, one in sources.items()}
    except UserError as error:
        raise UserError(f"{problem}: {error} {way_out}") from error
    if models.main.learns and int(checksum(start)) != folder.inputs().start:
        raise UserError(f"{problem}: the model is not known to give the same weights. {way_out}")
    if 0 in folder.checkpoints.steps():
        _set_aside(folder, 0)
    say("Step 0 is rebuilt.")
    folder.checkpoints.save_start(start)
    folder.checkpoints.wait()
    return start


def _on_every_host(read: Callable[[], T]) -> T | None:
    try:
        result: T | None = read()
    except Damaged:
        result = None
    return result if all(hosts.all_gather(result is not None)) else None


def _set_aside(folder: RunFolder, step: int) -> None:
    hosts.barrier()  # All have seen the folder as it was.
    if hosts.is_first():
        kept = folder.checkpoints.set_aside(step)
        say(f"The checkpoint of step {step} is damaged, and is set aside as {kept}.")
    hosts.barrier()
