"""The weights of one step of a run, for use rather than for more training."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents.config.roles import FROZEN, POLICY, START, samples_from_start, trained_weights
from jaxagents.models.decoder import Params
from jaxagents.models.lora import merged
from jaxagents.runs.folder import RunFolder
from jaxagents.training.model import Model
from jaxagents.types.engine import Engine
from jaxagents.types.errors import UserError


@dataclass(frozen=True)
class StoredWeights:
    model: Model
    folder: RunFolder | Callable[[], Params]
    """For a recipe that has no run, a function that gives its starting weights."""
    step: int

    def start(self) -> Params:
        if callable(self.folder):
            return self.folder()
        return self.folder.checkpoints.weights(0, START, self.model.layout(self.model.start_dtype))

    def trained(self, name: str) -> Params:
        """What was trained under this name: a whole model, or an adapter."""
        programs = self.model.learner().programs
        if self.step and not callable(self.folder):
            return self.folder.checkpoints.weights(self.step, name, programs.state_layout.params)
        return programs.start({}, np.zeros(2, np.uint32)) if self.model.lora else self.start()

    def whole(self, name: str = POLICY) -> Params:
        """A plain model in float32, with any adapter merged."""
        if name == FROZEN:
            return jax.tree.map(lambda leaf: leaf.astype(jnp.float32), self.start())
        if name not in trained_weights(self.model.config):
            raise UserError("The run has no shared policy, as each trained role has an adapter.")
        if self.model.lora:
            return merged(self.start(), self.trained(name), self.model.arch.adapter_scale)
        return self.trained(name)

    def publish_to(self, engine: Engine) -> Engine:
        config = self.model.config
        if samples_from_start(config):
            engine.publish({FROZEN: self.start()})
        trained = {name: self.trained(name) for name in trained_weights(config)}
        engine.publish(trained, FROZEN if self.model.lora else None)
        return engine
