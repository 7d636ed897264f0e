import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxagents.learning.losses import LossSettings, StopGradient, kl_estimate, token_losses
from jaxagents.learning.objectives import Tokens, ppo
from jaxagents.learning.packing import Rows


def rows(**values):
    return Rows(*jnp.broadcast_arrays(*(jnp.asarray(values.get(n, 0.0)) for n in Rows._fields)))


def loss_of(log_prob, table, settings, old=None, anchor=None):
    return token_losses(jnp.asarray(log_prob), None, StopGradient(old, anchor), table, settings)[
        0
    ].sum()


def test_kl_estimates():
    def estimate(gap, name):
        return float(kl_estimate(jnp.array(-1.0), jnp.array(gap - 1.0), name))

    assert estimate(0.5, "k3") == pytest.approx(0.148721, abs=1e-6)
    assert estimate(-0.5, "k3") == pytest.approx(0.106531, abs=1e-6)
    assert (estimate(0.5, "k1"), estimate(0.5, "k2")) == (-0.5, 0.125)


@pytest.mark.parametrize("gap", [-200.0, 200.0])
@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_huge_gaps_give_finite_gradients(gap, estimator, weight):
    table = rows(advantage=-1.0, policy_weight=weight, kl_weight=weight, sampled_log_prob=-gap)
    settings, other = LossSettings(kl_estimator=estimator, importance_cap=2.0), jnp.array(gap)
    value, grad = jax.value_and_grad(loss_of)(0.0, table, settings, other, other)
    assert np.isfinite([value, grad]).all()


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "moves"),
    [
        (1.0, 2.0, -2.0, True),
        (1.25, 1.0, -1.25, True),
        (1.5, 1.0, -1.28, False),
        (0.5, 1.0, -0.5, True),
        (0.5, -1.0, 0.8, False),
        (2.0, -1.0, 2.0, True),
        (5.0, -1.0, 3.0, False),
    ],
)
def test_the_surrogate_clips_low_high_and_dual(ratio, advantage, loss, moves):
    def surrogate(log_prob):
        return ppo(Tokens(log_prob, 0.0, advantage), clip_high=0.28, dual_clip=3.0)

    (value, clipped), grad = jax.value_and_grad(surrogate, has_aux=True)(jnp.log(ratio))
    assert clipped != moves
    assert (value, grad) == pytest.approx((loss, loss if moves else 0), rel=1e-5)


@pytest.mark.parametrize(("sampled", "weight"), [(0.4, 1.25), (0.1, 2.0), (1.0, 0.5)])
def test_importance_weights_are_truncated(sampled, weight):
    table = rows(advantage=1.0, policy_weight=1.0, sampled_log_prob=np.log(sampled))
    settings = LossSettings(importance_cap=2.0)
    grad = jax.grad(loss_of)(jnp.log(0.5), table, settings)
    assert grad == pytest.approx(-weight, rel=1e-5)


@pytest.mark.parametrize(("estimator", "forward"), [("k1", False), ("k2", False), ("k3", True)])
def test_the_expected_gradient_is_that_of_a_true_kl(estimator, forward):
    logits, anchor = jnp.array([0.3, -0.2, 1.0]), jax.nn.log_softmax(jnp.array([0.0, 0.5, 0.1]))
    table = rows(kl_weight=jax.nn.softmax(logits), policy_weight=np.ones(3), advantage=np.zeros(3))

    def expected_loss(logits):
        settings = LossSettings(kl_estimator=estimator)
        return loss_of(jax.nn.log_softmax(logits), table, settings, anchor=anchor)

    def true_kl(logits):
        policy = jax.nn.log_softmax(logits)
        p, q = (anchor, policy) if forward else (policy, anchor)
        return (jnp.exp(p) * (p - q)).sum()

    np.testing.assert_allclose(
        jax.grad(expected_loss)(logits), jax.grad(true_kl)(logits), atol=1e-6
    )
