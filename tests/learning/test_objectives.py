"""Each loss rule over four updates, against torch with one sequence for each call."""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxagents as ja
from jaxagents.credit.rules import loss_positions
from jaxagents.learning.learner import Learner
from jaxagents.learning.losses import LossSettings
from jaxagents.learning.objectives import Objective
from jaxagents.learning.optimizer import Optimizer
from jaxagents.learning.passes import PassSettings
from jaxagents.learning.prepared import UpdateStats
from jaxagents.models.checkpoints.saving import save_weights
from jaxagents.models.sharding import make_mesh
from jaxagents.models.tree_attention import BlockwiseAttention
from tests.checkpoints import VOCAB, load, reference_model
from tests.learning.test_gradient import random_targets
from tests.training.test_training import doors_config

LOW, HIGH, RATE, UPDATES = 0.1, 0.15, 0.01, 4
TARGETS = [
    replace(
        target,
        advantage=np.mean(target.advantage),
        kl_weight=0,
        entropy_weight=0,
        imitation_weight=0,
        tree_index=n % 2,
        episode=n % 3,
    )
    for n, target in enumerate(random_targets(5))
]


@ja.sequence_level
def by_episode(tokens):
    gap = tokens.log_prob - tokens.old_log_prob
    return -jnp.tanh(jax.ops.segment_sum(gap, tokens.episode, len(gap)))[tokens.episode]


def plain_losses(rule, now, old):
    """As the papers write them. Gives each call's summed loss, and how many tokens it clipped."""
    import torch

    gaps = [mine - theirs for mine, theirs in zip(now, old, strict=True)]
    for target, log_probs, gap in zip(TARGETS, now, gaps, strict=True):
        ratio = (gap.mean().expand(len(gap)) if rule == "gspo" else gap).exp()
        limited, advantage = ratio.clamp(1 - LOW, 1 + HIGH), float(target.advantage)
        if rule == "cispo":
            yield -(limited.detach() * advantage * log_probs).sum(), (limited != ratio).sum()
        elif rule is by_episode:
            key = target.tree_index, target.episode
            own = (
                g for t, g in zip(TARGETS, gaps, strict=True) if (t.tree_index, t.episode) == key
            )
            yield -len(gap) * sum(one.sum() for one in own).tanh(), 0
        else:
            free, held = ratio * advantage, limited * advantage
            yield -torch.minimum(free, held).sum(), (held < free).sum()


@cache
def plain_updates(folder, rule):
    """For each update, its loss, its gradient and its clipped share."""
    import torch

    model, old, updates = reference_model(folder), None, []

    def log_probs(one):
        logits = model(torch.tensor([one.prompt + one.reply.ids])).logits[0, len(one.prompt) - 1 :]
        for index in loss_positions(one):
            allowed = list(one.allowed[index] if one.allowed else range(VOCAB))
            row = (logits[index, allowed] / one.temperature).log_softmax(-1)
            yield row[allowed.index(one.reply.ids[index])]

    for _ in range(UPDATES):
        now = [torch.stack(list(log_probs(target.call))) for target in TARGETS]
        old = old or [one.detach() for one in now]
        losses, clipped = zip(*plain_losses(rule, now, old), strict=True)
        loss = sum(t.policy_weight * one for t, one in zip(TARGETS, losses, strict=True))
        model.zero_grad()
        loss.backward()
        grads = {name: one.grad.numpy().copy() for name, one in model.named_parameters()}
        updates.append((loss.item(), grads, int(sum(clipped)) / sum(map(len, now))))
        for one in model.parameters():
            one.data -= RATE * one.grad
    return updates


@pytest.mark.parametrize(
    ("mesh", "pack"),
    [
        ((1, 1, 1), 64),
        pytest.param((1, 1, 1), 384, marks=pytest.mark.slow),
        pytest.param((2, 1, 2), 64, marks=pytest.mark.slow),
        pytest.param((2, 1, 2), 384, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("rule", ["ppo", "gspo", "cispo", by_episode])
@pytest.mark.long
def test_four_updates_match_separate_sequences(checkpoint, tmp_path, rule, mesh, pack):
    section = {"rule": rule, "options": {}, "clip_low": LOW, "clip_high": HIGH, "dual_clip": 0.0}
    mesh = make_mesh(*mesh)
    arch, params = load(checkpoint, mesh)
    loss = LossSettings(Objective.of(section))
    passes = PassSettings(arch, VOCAB, logit_rows=16, attention=BlockwiseAttention(16), loss=loss)
    learner = Learner(passes, Optimizer(), mesh, [pack])
    batch = learner.prepare(TARGETS, old=learner.scorer(params))
    assert (sum(len(one.tries) for one in batch) > 2) == (pack == 64)
    for value, expected, _ in plain_updates(checkpoint, rule):
        grads, losses = learner.gradient(params, batch)
        assert float(sum(losses)) == pytest.approx(value, rel=1e-3, abs=1e-5)
        save_weights(grads, arch, tmp_path)
        for name, ours in load_file(tmp_path / "model.safetensors").items():
            assert np.linalg.norm(ours - expected[name]) <= 1e-3 * np.linalg.norm(ours), name
        params = jax.tree.map(lambda one, grad: one - RATE * grad, params, grads)
    clipped = np.mean([share for *_, share in plain_updates(checkpoint, rule)])
    assert np.mean(UpdateStats.of([], batch).clipped) == pytest.approx(clipped)
    assert clipped >= 0.1 or rule is by_episode


def test_the_three_gradients_differ(checkpoint):
    ppo, gspo, cispo = (
        np.concatenate([one.ravel() for one in plain_updates(checkpoint, rule)[-1][1].values()])
        for rule in ("ppo", "gspo", "cispo")
    )
    for one, other in ((ppo, gspo), (ppo, cispo), (gspo, cispo)):
        assert np.linalg.norm(one - other) > 0.1 * np.linalg.norm(one)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"loss.rule": lambda tokens: tokens.log_prob.sum()}, "a loss for each token"),
        ({"loss.rule": lambda tokens: tokens.log_prob * tokens.call}, "sequence_level"),
        ({"loss.rule": "gsop"}, "gspo"),
        ({"loss.options.clip": 1}, "clip"),
        ({"loss.rule": "cispo", "loss.dual_clip": 3}, "dual_clip"),
    ],
)
def test_a_rule_that_cannot_work_is_refused(tmp_path, settings, cause):
    with pytest.raises(ja.UserError, match=cause):
        ja.train(doors_config(**settings), tmp_path)
