"""The weighted loss of each token: the rule's, the KL term, the entropy bonus and imitation."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxagents.learning.objectives import Objective, Tokens, bounded
from jaxagents.learning.packing import Rows

_MAX_K3 = 10.0


@dataclass(frozen=True)
class LossSettings:
    objective: Objective = field(default_factory=Objective)
    kl_estimator: str = "k3"
    importance_cap: float = 0.0
    """Zero is off."""
    value_clip: float = 0.2


class Fixed(NamedTuple):
    """Numbers for each row that the gradient does not flow through, where they are needed."""

    old: jax.Array | None = None
    anchor: jax.Array | None = None
    slope: jax.Array | None = None
    """For a sequence-level rule, the derivative of its whole loss by the row's log-prob."""


def kl_estimate(log_prob: jax.Array, anchor_log_prob: jax.Array, estimator: str) -> jax.Array:
    """With `d = anchor - policy`: k1 is `-d`, k2 is `d^2 / 2`, and k3 is `e^d - 1 - d`."""
    gap = bounded(anchor_log_prob - log_prob)
    if estimator == "k1":
        return -gap
    if estimator == "k2":
        return jnp.square(gap) / 2
    return jnp.minimum(jnp.expm1(gap) - gap, _MAX_K3)


def rule_losses(
    log_prob: jax.Array, fixed: Fixed, rows: Rows, settings: LossSettings, *sequences: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The rule's weighted losses, and which rows it clipped. `sequences` are calls and episodes."""
    old = jax.lax.stop_gradient(log_prob) if fixed.old is None else fixed.old
    advantage, weight, counts = rows.advantage, rows.policy_weight, rows.policy_weight != 0
    if fixed.anchor is not None and settings.kl_estimator == "k1":
        # In the loss, k1's gradient would have a mean of zero. It belongs in the reward.
        coefficient = rows.kl_weight / jnp.where(counts, weight, 1)
        advantage -= coefficient * kl_estimate(old, fixed.anchor, "k1")
    if settings.importance_cap:
        weight *= jnp.minimum(
            jnp.exp(bounded(old - rows.sampled_log_prob)), settings.importance_cap
        )
    # A padding row may be at any log-prob, and a rule need not be finite there.
    flat = (jnp.where(counts, x, -1).ravel() for x in (log_prob, old, advantage))
    loss, clipped = (x.reshape(old.shape) for x in settings.objective(Tokens(*flat, *sequences)))
    return jnp.where(counts, weight * loss, 0), clipped


def token_losses(
    log_prob: jax.Array, entropy: jax.Array | None, fixed: Fixed, rows: Rows, settings: LossSettings
) -> tuple[jax.Array, jax.Array]:
    """Each row's weighted loss, and whether it was clipped."""
    if fixed.slope is None:
        loss, clipped = rule_losses(log_prob, fixed, rows, settings)
    else:
        loss = fixed.slope * (log_prob - jax.lax.stop_gradient(log_prob))
        clipped = jnp.zeros(loss.shape, bool)
    loss -= rows.imitation_weight * log_prob
    if fixed.anchor is not None and settings.kl_estimator != "k1":
        loss += rows.kl_weight * kl_estimate(log_prob, fixed.anchor, settings.kl_estimator)
    if entropy is not None:
        loss -= rows.entropy_weight * entropy
    return loss, clipped


def value_losses(
    value: jax.Array, old_value: jax.Array | None, rows: Rows, settings: LossSettings
) -> jax.Array:
    """`max((V - R)^2, (clip(V, old - c, old + c) - R)^2) / 2`, weighted (Schulman et al. 2017)."""
    error = jnp.square(value - rows.returns)
    if old_value is not None:
        clipped = jnp.clip(value, old_value - settings.value_clip, old_value + settings.value_clip)
        error = jnp.maximum(error, jnp.square(clipped - rows.returns))
    return rows.value_weight * error / 2
