"""Grouped products, and the replay of the sampler's routing."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxagents as ja
from jaxagents.distributed.wire import from_wire, to_wire
from jaxagents.models.kernels import pallas, plain
from jaxagents.models.kernels.trial import grouped_fault
from tests.checkpoints import reference_model, write_checkpoint
from tests.models.test_families import run_config
from tests.sampling.test_sampler import complete, make_sampler, uneven_requests


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("moe"), "qwen3_moe")


@pytest.mark.parametrize("sizes", [[0, 0, 23, 0], [6, 6, 6, 5], [1, 13, 0, 9], [0, 1, 0, 1]])
def test_no_row_is_dropped_however_uneven_the_groups(sizes):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(sum(sizes), 5)), rng.normal(size=(4, 3, 5))
    expected = np.einsum("ri,roi->ro", x, np.repeat(weights, sizes, axis=0))
    out = jax.jit(plain.grouped)(x, weights, np.array(sizes))
    np.testing.assert_allclose(out, expected, atol=1e-5)


@pytest.mark.long
def test_the_trial_passes_the_tpus_product_and_fails_a_wrong_one():
    assert grouped_fault(pallas.grouped, 8, 16) == ""
    assert "off by" in grouped_fault(lambda x, w, sizes: plain.grouped(x, w, sizes[::-1]), 8, 16)


def test_a_call_has_the_experts_of_each_token_also_from_the_cache(folder):
    import torch

    sampler, model = make_sampler(folder, path="paged", decode_rows=(8,)), reference_model(folder)
    requests = uneven_requests(12)
    for _ in range(2):  # The second turn finds the first one's replies in the cache.
        completions = complete(sampler, requests)
        for request, done in zip(requests, completions, strict=True):
            ids = torch.tensor([[*request.prompt, *done.ids[:-1]]])
            scores = torch.stack(model(ids, output_router_logits=True).router_logits, 1)
            routes = np.frombuffer(b"".join(done.routes), np.int16).reshape(-1, 2, 2)
            np.testing.assert_array_equal(routes, scores.topk(2).indices)
        pairs = zip(requests, completions, strict=True)
        requests = [replace(one, prompt=(*one.prompt, *done.ids, 7)) for one, done in pairs]


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.long
def test_the_trainer_goes_by_the_samplers_routes(folder, replay):
    trainer = ja.Trainer.from_recipe(run_config(folder), {"model.replay_routing": replay})
    trees = trainer.roll_out()
    assert [c.routes for c in from_wire(json.loads(json.dumps(to_wire(trees[0]))), None).calls] == [
        call.routes for call in trees[0].calls
    ]
    params = trainer.state.trained["policy"].params
    params["layers"]["router"] *= 0
    before = np.array(params["layers"]["expert_up"])
    batch = trainer.annotate(trees)
    metrics = trainer.update(batch, dict.fromkeys(batch.calls, 1.0))
    moved = (trainer.state.trained["policy"].params["layers"]["expert_up"] != before).any((2, 3))[0]
    routes = np.frombuffer(b"".join(r for c in batch.calls for r in c.routes), np.int16)
    sampled = np.isin(range(6), routes.reshape(-1, 2, 2)[:, 0])
    assert sampled.sum() > 2
    # Among equal scores, the trainer's own router takes the first two.
    assert moved.tolist() == (sampled.tolist() if replay else [True] * 2 + [False] * 4)
    assert 1 < metrics["experts/busiest"] <= 3
    assert 0 <= metrics["experts/idle"] < 0.5


def test_adapters_that_would_touch_only_experts_are_refused(folder):
    with pytest.raises(ja.UserError, match="To adapt its experts, add experts"):
        ja.Trainer.from_recipe(run_config(folder), {"lora": {"rank": 2, "targets": ["up"]}})
