"""Top-k and top-p."""

import jax
import numpy as np
import pytest
from scipy.special import softmax

import jaxagents as ja
from jaxagents.sampling.drawing import draw, truncated
from tests.training.test_training import doors_config


def test_the_kept_tokens_are_those_that_transformers_keeps():
    import torch
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    cases = [(0, 1.0), (5, 1.0), (0, 0.6), (20, 0.8), (1, 0.9), (0, 0.001), (90, 0.95)]
    logits = np.random.default_rng(0).normal(0, 2, (len(cases), 50)).astype(np.float32)
    cut, kept = truncated(logits, *map(np.array, zip(*cases, strict=True)))
    for row, (top_k, top_p) in enumerate(cases):
        theirs = TopKLogitsWarper(top_k or 50)(None, torch.tensor(logits[row : row + 1]))
        expected = np.isfinite(TopPLogitsWarper(top_p)(None, theirs)[0].numpy())
        np.testing.assert_array_equal(np.isfinite(cut[row]), expected)
        assert kept[row] == pytest.approx(softmax(logits[row])[expected].sum(), rel=1e-5)


@pytest.mark.parametrize("shift", [0, 40, -40])
def test_draws_with_a_top_p_have_the_distribution_that_transformers_gives(shift):
    import torch
    from transformers import TopPLogitsWarper

    logits = (np.random.default_rng(1).normal(0, 3, (1, 20_000)) + shift).astype(np.float32)
    expected = TopPLogitsWarper(0.95)(None, torch.tensor(logits))[0].softmax(-1).numpy()
    cut, _ = jax.jit(truncated)(logits, None, np.float32([0.95]))
    np.testing.assert_array_equal(np.isfinite(cut[0]), expected > 0)
    uniforms = (np.arange(50_000, dtype=np.float32) + 0.5) / 50_000
    drawn = jax.lax.map(lambda u: draw(cut, u[None], np.zeros(1, bool))[0], uniforms)
    np.testing.assert_allclose(np.bincount(drawn, minlength=20_000) / 50_000, expected, atol=3e-5)


def test_ties_stay_and_neighbouring_floats_are_told_apart():
    above = np.nextafter(np.float32(-2), 0)
    logits = np.float32([[1, 3, 3, 3, -1e30], [-2, above, -2, -5, -1e30]])
    for top_k, top_p in ((np.array([2, 1]), None), (None, np.float32([0.4, 0.2]))):
        cut, _ = truncated(logits, top_k, top_p)
        assert [np.flatnonzero(row).tolist() for row in np.isfinite(cut)] == [[1, 2, 3], [1]]


@pytest.mark.long
def test_training_draws_from_the_kept_set_and_weighs_each_token_by_its_ratio():
    settings = {"roles.first.top_k": 2, "loss.kl": 0, "rollout.tasks": 16}
    trainer = ja.Trainer.from_recipe(doors_config(**settings))
    batch = trainer.annotate(trainer.roll_out())
    first, second = ([c for c in batch.calls if c.role == role] for role in ("first", "second"))
    chances = {call.reply.text: np.exp(call.log_probs[0]) for call in first}
    assert (len(chances), len({call.reply.text for call in second})) == (2, 3)
    assert 2 / 3 < (mass := sum(chances.values())) < 0.95
    metrics = trainer.update(batch, dict.fromkeys(batch.calls, 1.0))
    assert metrics["loss"] == pytest.approx(-(mass + 1) / 2, rel=1e-4)
    assert metrics["log_prob_gap/max"] < 1e-3


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [("top_p", 0, "above zero"), ("top_p", 95, "at most 1"), ("top_k", 1, "cannot be 1")],
)
def test_a_cut_that_cannot_work_is_refused(key, value, cause):
    with pytest.raises(ja.UserError, match=cause):
        ja.Trainer.from_recipe(doors_config(), {f"role.{key}": value})
