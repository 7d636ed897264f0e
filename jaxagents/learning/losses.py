"""The loss of one token. Every difference of log-probs is bounded before it is exponentiated."""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp

from jaxagents.learning.packing import Rows

_MAX_LOG_RATIO = 20.0
_MAX_K3 = 10.0


@dataclass(frozen=True)
class LossSettings:
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float = 0.0
    """Zero is off."""
    kl_estimator: str = "k3"
    importance_cap: float = 0.0
    """Zero is off."""
    value_clip: float = 0.2


def _bounded(log_ratio: jax.Array) -> jax.Array:
    return jnp.clip(log_ratio, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def clipped_surrogate(
    log_prob: jax.Array, old_log_prob: jax.Array, advantage: jax.Array, settings: LossSettings
) -> jax.Array:
    """`-min(r A, clip(r, 1 - low, 1 + high) A)` (PPO, Schulman et al. 2017).

    With a dual clip c, the loss of a negative advantage is at most `-c A` (Ye et al. 2020).
    """
    chex.assert_equal_shape([log_prob, old_log_prob, advantage])
    ratio = jnp.exp(_bounded(log_prob - old_log_prob))
    clipped = jnp.clip(ratio, 1 - settings.clip_low, 1 + settings.clip_high)
    loss = jnp.where(ratio * advantage <= clipped * advantage, ratio, clipped) * -advantage
    if settings.dual_clip:
        return jnp.where(advantage < 0, jnp.minimum(loss, -settings.dual_clip * advantage), loss)
    return loss


def kl_estimate(log_prob: jax.Array, anchor_log_prob: jax.Array, estimator: str) -> jax.Array:
    """With `d = anchor - policy`: k1 is `-d`, k2 is `d^2 / 2`, and k3 is `e^d - 1 - d`."""
    gap = _bounded(anchor_log_prob - log_prob)
    if estimator == "k1":
        return -gap
    if estimator == "k2":
        return jnp.square(gap) / 2
    return jnp.minimum(jnp.expm1(gap) - gap, _MAX_K3)


def token_losses(
    log_prob: jax.Array,
    entropy: jax.Array | None,
    old_log_prob: jax.Array | None,
    anchor_log_prob: jax.Array | None,
    rows: Rows,
    settings: LossSettings,
) -> jax.Array:
    """Each row's weighted loss. With no `old_log_prob`, the weights are those that sampled."""
    old = jax.lax.stop_gradient(log_prob) if old_log_prob is None else old_log_prob
    # The surrogate scales with the advantage, so the weight can go inside it.
    advantage = rows.policy_weight * rows.advantage
    loss = -rows.imitation_weight * log_prob
    if anchor_log_prob is not None and settings.kl_estimator == "k1":
        # In the loss, k1's gradient would have a mean of zero. It belongs in the reward.
        advantage -= rows.kl_weight * kl_estimate(old, anchor_log_prob, "k1")
    elif anchor_log_prob is not None:
        loss += rows.kl_weight * kl_estimate(log_prob, anchor_log_prob, settings.kl_estimator)
    if settings.importance_cap:
        gap = _bounded(old - rows.sampled_log_prob)
        advantage *= jnp.minimum(jnp.exp(gap), settings.importance_cap)
    if entropy is not None:
        loss -= rows.entropy_weight * entropy
    return loss + clipped_surrogate(log_prob, old, advantage, settings)


def value_losses(
    value: jax.Array, old_value: jax.Array | None, rows: Rows, settings: LossSettings
) -> jax.Array:
    """`max((V - R)^2, (clip(V, old - c, old + c) - R)^2) / 2`, weighted (Schulman et al. 2017)."""
    error = jnp.square(value - rows.returns)
    if old_value is not None:
        clipped = jnp.clip(value, old_value - settings.value_clip, old_value + settings.value_clip)
        error = jnp.maximum(error, jnp.square(clipped - rows.returns))
    return rows.value_weight * error / 2
