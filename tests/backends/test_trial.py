"""The trial of a fused kernel at start-up, and the accelerator's path in a whole run."""

from functools import partial

import jax
import pytest

import jaxagents as ja
from jaxagents.backends.backend import Backend
from jaxagents.models.kernels import pallas
from jaxagents.models.kernels.plain import PLAIN
from jaxagents.models.kernels.trial import Heads, sampler_fault, update_fault
from tests.quick import QUICK

HEADS = Heads(4, 2, 16)
INTERPRETED = pallas.PALLAS._replace(
    masked=partial(pallas.masked, interpret=True), paged=partial(pallas.paged, interpret=True)
)


@pytest.mark.long
def test_the_tpus_kernels_pass_in_interpret_mode():
    assert update_fault(INTERPRETED, HEADS) == sampler_fault(INTERPRETED, HEADS, (1, 4)) == ""


def test_a_kernel_that_ignores_its_mask_or_its_lengths_fails():
    def unmasked(q, k, v, mask, lengths):
        return jax.nn.dot_product_attention(q, k, v)

    def one_short(q, keys, values, table, lengths):
        return PLAIN.paged(q, keys, values, table, lengths + 1)

    assert "off by" in update_fault(PLAIN._replace(masked=unmasked), HEADS)
    assert "off by" in sampler_fault(PLAIN._replace(paged=one_short), HEADS, (1,))


@pytest.mark.long
def test_a_fall_back_shows_in_the_metrics(monkeypatch):
    def broken(*arguments):
        raise RuntimeError("no such engine")

    kernels = PLAIN._replace(name="half broken", masked=broken)
    monkeypatch.setattr("jaxagents.backends.backend._fused_kernels", lambda platform: kernels)
    monkeypatch.setattr("jaxagents.training.model.local_backend", lambda _: Backend("gpu", 1 << 30))
    small = {"warm_start.steps": 0, "sampler.pool_tokens": 4096, "rollout.tasks": 2}
    with pytest.warns(UserWarning, match="half broken kernel failed: no such engine"):
        metrics = ja.Trainer.from_recipe("mhgpo:demo", QUICK | small).take_step().metrics
    assert (metrics["fused_attention/sampler"], metrics["fused_attention/update"]) == (1, 0)
    assert 0 < metrics["log_prob_gap/mean"] < 0.05  # In bfloat16.
