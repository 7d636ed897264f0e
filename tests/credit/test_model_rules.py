"""The rules that use a teacher or a critic, against plain calculations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxagents.assembly.method import Method
from jaxagents.config.recipes import build_config
from jaxagents.credit.critics import central, critic, factorised, gae
from jaxagents.credit.distillation import teacher
from jaxagents.credit.rules import Batch
from jaxagents.credit.table import value_table
from jaxagents.learning.losses import LossSettings, StopGradient, token_losses, value_losses
from jaxagents.training.annotation import with_teacher, with_values
from jaxagents.types.tree import Episode, Reward, Task, Tree
from tests.learning.test_losses import rows
from tests.scripted import call


def batch_of(episodes, score, rule):
    def scores(calls):
        return {one: np.asarray(score(one), float) for one in calls}

    method = Method(build_config({"credit.rule": rule}))
    batch = with_teacher(Batch([Tree(Task("q"), episodes)]), method, scores)
    return with_values(batch, method, scores, lambda text: [0], 99)


def test_the_worked_distillation():
    one = call(ids=(2, 3), log_probs=(-2.0, -1.0))
    credit = teacher(batch_of([Episode(calls=[one])], lambda _: (-1, -3), teacher))[one]
    assert credit.advantage == pytest.approx([0.01, -0.02])


@pytest.mark.parametrize("same", [False, True])
def test_the_expected_gradient_is_the_coefficient_times_the_reverse_kls(same):
    logits = jnp.array([0.3, -1.0, 2.0, 0.5])
    student = jax.nn.log_softmax(logits)
    taught = student if same else jax.nn.log_softmax(jnp.array([1.0, 0.0, -0.5, 2.0]))
    calls = [call(ids=[token], log_probs=(float(student[token]),)) for token in range(4)]
    batch = batch_of(
        [Episode(calls=[one]) for one in calls], lambda c: [taught[c.reply.ids[0]]], teacher
    )
    advantages = [credit.advantage[0] for credit in teacher(batch, coefficient=0.3).values()]

    def expected_loss(logits):
        table = rows(advantage=advantages, policy_weight=jnp.exp(student))
        log_probs = jax.nn.log_softmax(logits)
        return token_losses(log_probs, None, StopGradient(), table, LossSettings())[0].sum()

    def reverse_kl(logits):
        return (jax.nn.softmax(logits) * (jax.nn.log_softmax(logits) - taught)).sum()

    gradient = jax.grad(expected_loss)(logits)
    np.testing.assert_allclose(gradient, 0.3 * jax.grad(reverse_kl)(logits), atol=1e-6)
    assert gradient.any() != same


def test_gae_is_the_weighted_sum_of_td_errors():
    values = np.random.default_rng(0).normal(size=5)
    errors = np.append(0.9 * values[1:], 2.0) - values
    plain = [sum((0.9 * 0.8) ** k * e for k, e in enumerate(errors[t:])) for t in range(5)]
    assert gae(values, 2.0, 0.9, 0.8) == pytest.approx(plain)


def test_a_calls_last_decided_token_earns_the_outcome_and_its_penalty():
    one = call(ids=(2, 3, 4), allowed=((2, 9), (3, 9), (4,)))
    episode = Episode(calls=[one], reward=Reward(1.0, local={"role": {"format": -0.25}}))
    batch = batch_of([episode], lambda _: (0.5, 0.25, 0), critic)
    credits = critic(batch)
    assert credits[one].advantage.tolist() == [0.25, 0.5, 0]
    (target,) = value_table(batch, credits).values()
    assert (target.returns[:2].tolist(), target.value_weight) == ([0.75, 0.75], 0.5)


def test_the_value_loss_takes_the_worse_of_the_clipped_and_the_plain():
    table = rows(returns=[1.0, 1.0], value_weight=1.0)
    losses = value_losses(jnp.array([0.9, -1.0]), jnp.zeros(2), table, LossSettings(value_clip=0.2))
    assert losses == pytest.approx([0.8**2 / 2, 2.0])


def two_rounds():
    a, b = call("a", prompt=[1], ids=[5]), call("b", prompt=[2, 2], ids=[6])
    return [a, b, call("a", a, b, prompt=[3, 3, 3], ids=[7])]


def test_the_central_critic_reads_every_role_and_credits_by_round():
    calls = two_rounds()
    batch = batch_of(
        [Episode(calls=calls, reward=Reward(1.0))], lambda c: [0.1 * len(c.prompt)], central
    )
    credits = central(batch, lam=0.0)
    assert [credits[one].advantage for one in calls] == pytest.approx([0.4, 0.4, 0.5])
    assert [t.call.prompt for t in value_table(batch, credits).values()][1] == (1, 0, 5, 0, 6)


def test_a_rounds_qs_are_fitted_to_sum_to_the_outcome():
    calls = two_rounds()
    batch = batch_of(
        [Episode(calls=calls, reward=Reward(1.0))], lambda c: [0.1 * len(c.prompt) ** 2], factorised
    )
    plain, credits = factorised(batch, lam=0), factorised(batch)
    # The Qs are 0.4, 0.9 and 1.6, so their sums are too high by 0.3 and by 0.6.
    assert [plain[one].advantage for one in calls] == pytest.approx([0.3, 0.5, 0.7])
    assert [credits[one].advantage for one in calls] == pytest.approx([0.0, 0.2, 0.1])
    fits = [target.returns for target in value_table(batch, credits).values()]
    assert fits == pytest.approx([0.25, 0.25, 0.75, 0.75, 1.0, 1.0])
