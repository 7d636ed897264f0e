"""The weights of one step of a run, for use rather than for more training."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents.config.roles import (
    FROZEN,
    POLICY,
    kind_of,
    on_model,
    samples_from_start,
)
from jaxagents.models.decoder import Params
from jaxagents.models.lora import merged
from jaxagents.runs.folder import RunFolder
from jaxagents.training.model import Model, Models
from jaxagents.types.engine import Engine
from jaxagents.types.errors import UserError


@dataclass(frozen=True)
class StoredWeights:
    models: Models
    folder: RunFolder | Callable[[Model], Params]
    """For a recipe that has no run, a function that gives a model's starting weights."""
    step: int

    def start(self, model: Model) -> Params:
        if callable(self.folder):
            return self.folder(model)
        return self.folder.checkpoints.start(model.key, model.layout(model.start_dtype))

    def trained(self, name: str) -> Params:
        """What was trained under this name: a whole model, or an adapter."""
        model = self.models.of(name)
        programs = model.learner().programs
        if self.step and not callable(self.folder):
            return self.folder.checkpoints.weights(self.step, name, programs.state_layout.params)
        return programs.start({}, np.zeros(2, np.uint32)) if model.lora else self.start(model)

    def whole(self, name: str = POLICY) -> Params:
        """A plain model in float32, with any adapter merged."""
        model = self.models.of(name)
        if kind_of(name) == FROZEN:
            return jax.tree.map(lambda leaf: leaf.astype(jnp.float32), self.start(model))
        if name not in model.published:
            raise UserError(
                "The run has no shared policy, as each trained role has its own weights."
            )
        if model.lora:
            return merged(self.start(model), self.trained(name), model.arch.adapter_scale)
        return self.trained(name)

    def publish_to(self, engine: Engine) -> Engine:
        config = self.models.config
        for key, model in self.models.items():
            if samples_from_start(config, key):
                engine.publish({on_model(FROZEN, key): self.start(model)})
        self.models.publish(
            engine, {name: self.trained(name) for m in self.models.values() for name in m.published}
        )
        return engine
