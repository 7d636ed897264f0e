"""Saves a `TrainerState` in a run folder, and restores the latest one that is intact.

What is damaged is set aside, and never deleted.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from jaxagents.assembly.models import Models, model_folders
from jaxagents.assembly.setup import Setup
from jaxagents.config.roles import CRITIC
from jaxagents.distributed import hosts
from jaxagents.models.decoder import Params
from jaxagents.models.weights import checksum
from jaxagents.runs.checkpoints import Damaged, train_state_items
from jaxagents.runs.folder import RunFolder
from jaxagents.support.progress import say
from jaxagents.training.state import TrainerState, Weights
from jaxagents.training.warm_start import starting_weights
from jaxagents.types.errors import UserError

T = TypeVar("T")


def save_state(folder: RunFolder, state: TrainerState) -> None:
    """Starts to write a state's arrays. Its numbers are already in the step's line of metrics."""
    items: dict[str, Any] = {str(name): params for name, params in state.snapshots.items()}
    for name, trained in state.trained.items():
        items |= train_state_items(name, trained)
    for age, weights in enumerate(reversed(state.lagged), 1):
        items |= {f"{name}.lag{age}": params for name, params in weights.items()}
    folder.checkpoints.save(state.step, items)


def restore_state(folder: RunFolder, layout: TrainerState) -> TrainerState | None:
    """Returns the latest state that every host can read, or None if there is only step 0."""
    checkpoints = folder.checkpoints

    def read(step: int) -> TrainerState:
        def weights(layouts: Weights, suffix: str = "") -> Weights:
            return {n: checkpoints.weights(step, n + suffix, layouts[n]) for n in layouts}

        trained = {n: checkpoints.train_state(step, n, layout.trained[n]) for n in layout.trained}
        ages = range(len(layout.lagged), 0, -1)
        lagged = tuple(weights(layout.lagged[0], f".lag{age}") for age in ages)
        return TrainerState(step, trained, weights(layout.snapshots), lagged)

    for step in reversed([step for step in checkpoints.steps() if step]):
        if CRITIC in layout.trained and not checkpoints.holds(step, CRITIC):
            raise UserError(
                f"The critic of step {step} has been deleted, and training needs it. Put "
                f"{folder.location}/checkpoints/{step}/critic back, or use a new folder."
            )
        if state := _on_every_host(partial(read, step)):
            tokens, last = logged_progress(folder, step)
            return replace(state, tokens=tokens, lowest_reward=last.get("lowest_reward"))
        _set_aside(folder, step)
    return None


def logged_progress(folder: RunFolder, step: int) -> tuple[int, dict[str, Any]]:
    """Returns the tokens up to a step, and that step's metrics, as the first host logged them."""
    lines = folder.metrics_until(step)
    tokens = sum(line["tokens"] for line in lines)
    return tuple(hosts.all_gather([tokens, lines[-1] if lines else {}])[0])


def restore_starts(folder: RunFolder, setup: Setup, models: Models) -> dict[str, Params]:
    """Returns each model's step 0. A damaged one is made again, if its sources give the same."""

    def read() -> dict[str, Params]:
        return {k: folder.checkpoints.start(k, m.layout(m.start_dtype)) for k, m in models.items()}

    if starts := _on_every_host(read):
        return starts
    problem = f"{folder.location}/checkpoints/0 is damaged, and cannot be rebuilt"
    way_out = "Restore it from a copy, or export a later step and train that in a new folder."
    try:
        sources = Models(model_folders(setup.config), setup.config, setup.method.needs)
        starts = {key: starting_weights(setup, models, model) for key, model in sources.items()}
    except UserError as error:
        raise UserError(f"{problem}: {error} {way_out}") from error
    if models.main.learns and int(checksum(starts)) != folder.inputs().start:
        raise UserError(f"{problem}: the model is not known to give the same weights. {way_out}")
    if 0 in folder.checkpoints.steps():
        _set_aside(folder, 0)
    say("Step 0 is rebuilt.")
    folder.checkpoints.save_start(starts)
    folder.checkpoints.wait()
    return starts


def _on_every_host(read: Callable[[], T]) -> T | None:
    """Returns what `read` gives, or None if it found damage on any host."""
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
