"""AdamW with a clipped gradient, which never applies a step that is not finite."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxagents.models.decoder import Params


class TrainState(NamedTuple):
    params: Params
    optimizer: Any


@dataclass(frozen=True)
class Optimizer:
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    """Zero is off."""

    def init(self, params: Params) -> Any:
        return optax.scale_by_adam().init(params)

    def apply(self, state: TrainState, grads: Params, rate: Any) -> tuple[TrainState, jax.Array]:
        """The next state, and the gradient's norm before clipping. Each part may have its rate."""
        norm = optax.tree.norm(grads)
        if self.max_grad_norm:
            scale = self.max_grad_norm / jnp.maximum(norm, self.max_grad_norm)
            grads = optax.tree.scale(scale, grads)
        adam = optax.scale_by_adam(self.beta1, self.beta2, self.eps)
        steps, moments = adam.update(grads, state.optimizer)
        if self.weight_decay:
            steps = optax.tree.add_scale(steps, self.weight_decay, state.params)
        params = jax.tree.map(
            lambda own, at, by: optax.tree.add_scale(at, -own, by), rate, state.params, steps
        )
        stepped = TrainState(params, moments)
        return optax.tree.where(jnp.isfinite(norm), stepped, state), norm


def learning_rate(step: int, peak: float, warmup_steps: int, decay_steps: int) -> float:
    """The rate of `step`, counted from 1: a linear warm-up, then a cosine down to a tenth.

    The horizon is not the run's `steps`, so that lengthening a run does not change its past.
    """
    if step < warmup_steps:
        return peak * step / warmup_steps
    if not decay_steps:
        return peak
    done = min((step - warmup_steps) / decay_steps, 1.0)
    return peak * (0.55 + 0.45 * math.cos(math.pi * done))
