"""Draws independent batches at fixed weights, and keeps a sketch of each one's gradient."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxagents.assembly.builder import build, check_for_training
from jaxagents.assembly.models import Model, Models
from jaxagents.assembly.setup import Setup
from jaxagents.assembly.stored_weights import StoredWeights
from jaxagents.config.recipes import build_config, plain
from jaxagents.config.roles import CRITIC, WeightsName
from jaxagents.config.schema import defaults
from jaxagents.credit.table import Target
from jaxagents.gradients.estimates import Gradients
from jaxagents.gradients.sketches import sketch
from jaxagents.inference.trained import TrainedTeam
from jaxagents.learning.learner import Reference
from jaxagents.learning.prepared import UpdateStats
from jaxagents.models.decoder import Params
from jaxagents.models.weights import cast
from jaxagents.support.garbage import rare_collections
from jaxagents.support.progress import counting
from jaxagents.training.state import TrainerState, initial_state
from jaxagents.training.trainer import Trainer
from jaxagents.training.warm_start import starting_weights
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Task

_FIRST_STEP_OF_THE_REFERENCE = 1 << 20
"""Seeds follow from the step. Arms share theirs, which pairs them, but the reference must not."""


class _IndependentBatches(Setup):
    """Gives each batch an order of tasks of its own, in the mix that one step of training has."""

    def __init__(self, config: ConfigDict, team: TrainedTeam) -> None:
        super().__init__(config, team.folder.inputs() if team.folder else None, team.setup.corpora)
        self._step = team.step + 1

    def tasks(self, step: int, refill: int = 0) -> list[Task]:
        return super().tasks(self._step, step * (self.config.rollout.refill_rounds + 1) + refill)


class _Sketcher(Trainer):
    """Takes steps as training does, but sketches the policy's gradient and does not apply it.

    Attributes:
        fits_critic: While this is true, steps only train the critic. Afterwards it is fixed too.
        sketches: The sketch and the squared norm for each set of weights, in the last step.
    """

    fits_critic = False
    sketches: dict[WeightsName, tuple[np.ndarray, np.ndarray]]

    def _fit(
        self, name: WeightsName, targets: Sequence[Target], rate: Any, reference: Reference | None
    ) -> UpdateStats:
        if (name == CRITIC) != self.fits_critic:
            return UpdateStats()
        if name == CRITIC:
            return super()._fit(name, targets, rate, reference)
        learner, base = self.learners[name], self._fixed.bases.get(name.model)
        packs = learner.prepare(targets, reference)
        self.pipeline.free_next_engine(self.state)
        gradient, _ = learner.gradient(self.state.trained[name].params, packs, base)
        key = jax.random.key(zlib.crc32(name.encode()))
        self.sketches[name] = jax.device_get(sketch(gradient, key))
        return UpdateStats()


class _ReferenceSketcher(_Sketcher):
    """Sums over tokens where a loss would average, as only the sum is the outcome's gradient."""

    def _fit(
        self, name: WeightsName, targets: Sequence[Target], rate: Any, reference: Reference | None
    ) -> UpdateStats:
        weight = 1 / self.config.rollout.tasks / self.config.branching.group
        return super()._fit(name, [replace(t, policy_weight=weight) for t in targets], rate, None)


def checked_setup(team: TrainedTeam, config: ConfigDict) -> Setup:
    """Returns one arm's setup, or refuses the arm. `config` is the team's, with the arm's rules."""
    # The number of steps only decides how soon a team that cannot learn is refused.
    setup = _IndependentBatches(build_config(config, {"steps": 100}), team)
    folder, teacher = team.folder, setup.config.teacher
    if setup.needs_teacher and not teacher.source:
        if not (folder and folder.config().teacher.recipe):
            raise UserError("`signal` trains no teacher. Train one, and set teacher.source.")
        teacher.source = str(folder.teacher)
    elif folder and folder.config().teacher.source not in ("", teacher.source) and teacher.source:
        raise UserError("A run keeps its teacher. To try another, give `signal` a recipe.")
    check_for_training(setup)
    return setup


def reference_config(config: ConfigDict) -> ConfigDict:
    """Returns the config of a plain policy gradient on the outcome, for the same team and tasks.

    Its episodes share nothing, and their baseline is the mean of their task's.
    """
    values, unset = plain(config), defaults()
    values["branching"] = {"rule": "independent", "group": max(config.branching.group, 4)}
    values["credit"] = {"rule": "joint"}
    values["loss"] = unset["loss"] | {"kl": 0.0}
    values["teacher"] = unset["teacher"]
    values["rollout"]["refill"] = False
    for role in values["roles"].values():
        for key in ("credit", "credit_options", "kl"):
            role.pop(key, None)
    return build_config(values)


def warm_starts_of(team: TrainedTeam) -> dict[str, Params]:
    """Trains an untrained recipe's warm start, and returns the weights by each model's key.

    It is trained once, under the recipe's own loss, so that all arms are drawn at the same weights.
    """
    if team.folder or not team.config.warm_start.steps:
        return {}
    models = build(team.setup, None, trains=True).models
    return {key: starting_weights(team.setup, models, model) for key, model in models.items()}


def draw(
    title: str,
    team: TrainedTeam,
    warm_starts: Mapping[str, Params],
    setup: Setup,
    batches: int,
    is_reference: bool,
) -> Gradients:
    """Returns the gradients of so many batches, at the weights of `team` or its `warm_starts`.

    A rule that needs a critic first gets as many batches again, on which a new critic is fitted.
    """
    trainer = _sketcher(team, warm_starts, setup, is_reference)
    fitting = batches if CRITIC in trainer.learners else 0
    rows = []
    with ExitStack() as stack:
        stack.callback(trainer.pipeline.cancel)
        stack.enter_context(rare_collections())
        advance = stack.enter_context(counting(title, fitting + batches))
        for index in range(fitting + batches):
            trainer.fits_critic, trainer.sketches = index < fitting, {}
            tokens = trainer.take_step().metrics["tokens"]
            if trainer.sketches:
                sketches, squared_norms = zip(*trainer.sketches.values(), strict=True)
                rows.append((np.concatenate(sketches), sum(squared_norms), tokens))
            advance()
    gradients = Gradients(*map(np.array, zip(*rows, strict=True)))
    if not np.isfinite(gradients.squared_norms).all():
        raise UserError(f"The gradient of {title} is not finite. Check the scale of the rewards.")
    return gradients


def _sketcher(
    team: TrainedTeam, warm_starts: Mapping[str, Params], setup: Setup, is_reference: bool
) -> _Sketcher:
    models, teacher = build(setup, team.folder, trains=True)

    def start_of(model: Model) -> Params:
        if warm_starts:  # It must be a copy, as a trainer's state consumes what it is made from.
            return cast(warm_starts[model.key], model.start_dtype)
        return starting_weights(setup, models, model)

    stored = StoredWeights(models, team.folder or start_of, team.step)
    starts = {key: stored.start(model) for key, model in models.items()}
    state = _state_with(stored, models, CRITIC in setup.method.needs, starts)
    if is_reference:
        state = replace(state, step=_FIRST_STEP_OF_THE_REFERENCE)
    kind = _ReferenceSketcher if is_reference else _Sketcher
    return kind(setup, models, starts, teacher=teacher.load() if teacher else None, state=state)


def _state_with(
    stored: StoredWeights, models: Models, has_critic: bool, starts: Mapping[str, Params]
) -> TrainerState:
    """Returns a state at step 0 that has the stored step's weights, and any critic new."""
    state = initial_state(models, has_critic, starts)
    if not stored.step:
        return state
    trained = {
        name: new if name == CRITIC else new._replace(params=stored.trained(name))
        for name, new in state.trained.items()
    }
    snapshots = {name: models.of(name).frozen(stored.trained(name)) for name in state.snapshots}
    state = replace(state, trained=trained, snapshots=snapshots)
    return state.with_lagged_copy(models, count=models.main.lag)
