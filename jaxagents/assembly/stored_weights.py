"""Reads weights for use: those of a run's step, and those that a new run starts from."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents.assembly.models import Model, Models, model_folders
from jaxagents.config.overrides import flatten
from jaxagents.config.recipes import written_in
from jaxagents.config.roles import (
    FROZEN,
    POLICY,
    WeightsName,
    model_names,
    roles_of,
    samples_from_start,
)
from jaxagents.models.checkpoints.loading import load_weights
from jaxagents.models.decoder import Params
from jaxagents.models.lora import merged
from jaxagents.models.weights import cast
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.references import Reference
from jaxagents.runs.storage import in_bucket
from jaxagents.types.engine import Engine
from jaxagents.types.errors import UserError


@dataclass(frozen=True)
class StoredWeights:
    """Reads the weights of one step of a run, without their optimizer's state."""

    models: Models
    folder: RunFolder | Callable[[Model], Params]
    """For a recipe that has no run, this is a function that gives a model's starting weights."""
    step: int

    @classmethod
    def of_another_run(
        cls, folder: RunFolder, step: int | str | None, overrides: Mapping[str, Any]
    ) -> "StoredWeights":
        """Returns the weights of a run that has a config and models of its own."""
        config = folder.config(overrides)
        return cls(Models(model_folders(config, folder), config), folder, folder.step(step))

    def start(self, model: Model) -> Params:
        """Returns a model's weights at step 0."""
        if callable(self.folder):
            return self.folder(model)
        return self.folder.checkpoints.start(model.key, model.layout(model.start_dtype))

    def trained(self, name: WeightsName) -> Params:
        """Returns what was trained under this name: a whole model, or an adapter."""
        model = self.models.of(name)
        programs = model.programs()
        if self.step and not callable(self.folder):
            return self.folder.checkpoints.weights(self.step, name, programs.state_layout.params)
        return programs.start({}, np.zeros(2, np.uint32)) if model.lora else self.start(model)

    def whole(self, name: WeightsName = POLICY) -> Params:
        """Returns a plain model in float32, with any adapter merged."""
        model = self.models.of(name)
        if name.kind == FROZEN:
            return jax.tree.map(lambda leaf: leaf.astype(jnp.float32), self.start(model))
        if name not in model.published:
            raise UserError(
                "The run has no shared policy, as each trained role has its own weights."
            )
        if model.lora:
            return merged(self.start(model), self.trained(name), model.arch.adapter_scale)
        return self.trained(name)

    def publish_to(self, engine: Engine) -> Engine:
        """Gives an engine all the weights that the roles run on, and returns it."""
        for key, model in self.models.items():
            if samples_from_start(self.models.config, key):
                engine.publish({WeightsName.of(FROZEN, key): self.start(model)})
        names = [name for model in self.models.values() for name in model.published]
        self.models.publish(engine, {name: self.trained(name) for name in names})
        return engine


def first_weights(model: Model, dtype: Any) -> Params:
    """Returns the weights that a model's name stands for: its files', or another run's step."""
    source = Reference.of(model_names(model.config)[model.key])
    if not source.is_run():
        return load_weights(model.folder, model.arch, model.mesh, dtype)
    folder = RunFolder(source.run)
    stored = StoredWeights.of_another_run(folder, source.step, {"mesh": model.config.mesh})
    return cast(stored.whole(source.weights(folder)), dtype)


def overrides_to_start_from(
    name: str, overrides: Mapping[str, Any], workdir: RunFolder
) -> dict[str, Any]:
    """Returns `overrides` with the models of the run `name` for the recipe's, and no warm start."""
    source, overrides = Reference.of(name), written_in(overrides)
    if "model.name" in overrides:
        raise UserError(
            "A run that starts from another has that run's model. Leave model.name out."
        )
    run = source.run if in_bucket(source.run) else os.path.abspath(os.path.expanduser(source.run))
    if workdir.has_trained():  # The other run may have gone on since, or have gone.
        stored = dict(flatten(workdir.stored()["config"]))
        before = Reference.of(stored["model.name"])
        if before.run == run and source.step in (None, "best", before.step):
            models = {k: v for k, v in stored.items() if str(v).startswith(f"{run}:{before.step}")}
            return {"warm_start.steps": 0, **models, **overrides}
    folder = RunFolder(run)
    start = f"{run}:{folder.step(source.step)}"
    models = {"model.name": start}
    first_role_of: dict[str, str] = {}
    for role_name, role in roles_of(folder.config())[1].items():
        if role.weights.model or (role.trained and role.weights.kind != POLICY):
            first_role = first_role_of.setdefault(role.weights, role_name)
            models[f"roles.{role_name}.model"] = f"{start}@{first_role}"
    return {"warm_start.steps": 0, **models, **overrides}
