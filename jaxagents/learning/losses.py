"""The weighted loss of each trained token.

A row is one trained token. Every array here has an entry for each row, and all have one shape:
[tries, rows] for a chunk of a pack, or [rows] for a sequence-level rule.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxagents.config.schema import default_of
from jaxagents.learning.objectives import Objective, Tokens, bounded
from jaxagents.learning.packing import Rows

_MAX_K3 = 10.0


@dataclass(frozen=True)
class LossSettings:
    """Holds the settings of the loss that are compiled into the gradient's program."""

    objective: Objective = field(default_factory=Objective)
    kl_estimator: str = default_of("loss.kl_estimator")
    importance_cap: float = 0.0
    """This bounds the importance weights between sampler and trainer. Zero turns them off."""
    value_clip: float = default_of("critic.clip")


class StopGradient(NamedTuple):
    """Holds the loss's inputs that the gradient does not flow through. Each may be absent."""

    old: jax.Array | None = None
    """These are the log-probs, or a critic's values, from before the batch's first update."""
    reference: jax.Array | None = None
    """These are the log-probs under the KL term's reference."""
    d_log_prob: jax.Array | None = None
    """For a sequence-level rule, this is dL/dlogp: the derivative of its whole loss."""


def kl_estimate(log_prob: jax.Array, reference_log_prob: jax.Array, estimator: str) -> jax.Array:
    """Estimates the KL divergence from the reference at each sampled token (Schulman 2020).

    With `d = reference - policy`: k1 is `-d`, k2 is `d^2 / 2`, and k3 is `e^d - 1 - d`.
    """
    chex.assert_equal_shape([log_prob, reference_log_prob])
    gap = bounded(reference_log_prob - log_prob)
    if estimator == "k1":
        return -gap
    if estimator == "k2":
        return jnp.square(gap) / 2
    return jnp.minimum(jnp.expm1(gap) - gap, _MAX_K3)


def rule_losses(
    log_prob: jax.Array,
    inputs: StopGradient,
    rows: Rows,
    settings: LossSettings,
    *sequences: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns `weight * min(old / sampled, cap) * rule(log_prob, old, advantage)` for each row.

    Args:
        log_prob: Each row's log-prob under the weights that are being trained.
        inputs: Without `old` log-probs, this is the batch's only update, and `log_prob` stands in.
        rows: Each row's advantage, weights and the log-prob that it was sampled with.
        settings: The rule, and the cap.
        *sequences: For a sequence-level rule, the index of each row's call and of its episode.

    Returns:
        The losses, and whether the rule clipped each row. Both have the shape of `log_prob`.
    """
    old = jax.lax.stop_gradient(log_prob) if inputs.old is None else inputs.old
    advantage, weight = rows.advantage, rows.policy_weight
    chex.assert_equal_shape([log_prob, old, advantage, weight, rows.sampled_log_prob, *sequences])
    is_real = weight != 0
    if inputs.reference is not None and settings.kl_estimator == "k1":
        # In the loss, k1's gradient would have a mean of zero. It belongs in the reward.
        coefficient = rows.kl_weight / jnp.where(is_real, weight, 1)
        advantage -= coefficient * kl_estimate(old, inputs.reference, "k1")
    if settings.importance_cap:
        importance = jnp.exp(bounded(old - rows.sampled_log_prob))
        weight *= jnp.minimum(importance, settings.importance_cap)
    # A padding row may be at any log-prob, and a rule need not be finite there.
    flat = (jnp.where(is_real, array, -1).ravel() for array in (log_prob, old, advantage))
    loss, clipped = settings.objective(Tokens(*flat, *sequences))
    return jnp.where(is_real, weight * loss.reshape(old.shape), 0), clipped.reshape(old.shape)


def token_losses(
    log_prob: jax.Array,
    entropy: jax.Array | None,
    inputs: StopGradient,
    rows: Rows,
    settings: LossSettings,
) -> tuple[jax.Array, jax.Array]:
    """Returns each row's whole loss, and whether the rule clipped it.

    The loss is the rule's, plus the KL term and imitation, minus the entropy bonus.
    """
    if inputs.d_log_prob is None:
        loss, clipped = rule_losses(log_prob, inputs, rows, settings)
    else:  # This is zero, and has the gradient of the sequence-level loss.
        loss = inputs.d_log_prob * (log_prob - jax.lax.stop_gradient(log_prob))
        clipped = jnp.zeros(loss.shape, bool)
    loss -= rows.imitation_weight * log_prob
    if inputs.reference is not None and settings.kl_estimator != "k1":
        loss += rows.kl_weight * kl_estimate(log_prob, inputs.reference, settings.kl_estimator)
    if entropy is not None:
        loss -= rows.entropy_weight * entropy
    chex.assert_equal_shape([loss, log_prob])
    return loss, clipped


def value_losses(
    value: jax.Array, old_value: jax.Array | None, rows: Rows, settings: LossSettings
) -> jax.Array:
    """Returns a critic's weighted loss for each row (Schulman et al. 2017).

    It is `max((V - R)^2, (clip(V, old - c, old + c) - R)^2) / 2`, where R is the row's return.
    """
    chex.assert_equal_shape([value, rows.returns, rows.value_weight])
    error = jnp.square(value - rows.returns)
    if old_value is not None:
        clipped = jnp.clip(value, old_value - settings.value_clip, old_value + settings.value_clip)
        error = jnp.maximum(error, jnp.square(clipped - rows.returns))
    return rows.value_weight * error / 2
