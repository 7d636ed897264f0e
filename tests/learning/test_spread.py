"""`mesh.context` and `mesh.expert` give the gradient of one device."""

from functools import cache

import jax
import numpy as np
import pytest

import jaxagents as ja
from jaxagents.backends.hlo import Program
from jaxagents.credit.table import Target
from jaxagents.learning.learner import Learner
from jaxagents.learning.optimizer import Optimizer
from jaxagents.learning.passes import PassSettings
from jaxagents.models.kernels import plain
from jaxagents.models.kernels.undefined import STAND_INS, marking_ungrouped
from jaxagents.models.lora import PROJECTIONS, Lora
from jaxagents.models.sharding import heads_axis, make_mesh
from jaxagents.models.tree_attention import BlockwiseAttention
from jaxagents.models.windowed_attention import WindowedAttention
from tests.checkpoints import VOCAB, load, write_checkpoint
from tests.learning.test_gradient import random_targets
from tests.models.test_families import run_config
from tests.quick import lines, weights
from tests.scripted import call

PACK = 256
ON_EXPERTS = Lora(2, (*PROJECTIONS, "experts"))


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: write_checkpoint(tmp_path_factory.mktemp(family), family))


def forked_targets():
    """One call is longer than a device's share, and others leave it around the shares' edges."""
    stem = np.random.default_rng(0).integers(0, 256, 150).tolist()
    forks = [call(prompt=[*stem[:n], 1], ids=[3, 4, 5]) for n in (149, 129, 128, 127, 64, 63, 2)]
    return random_targets(5, 16) + [Target(one, 1.0, 0.1, 0.1, 0.1, 0.1) for one in forks]


def gradient(folder, windowed=False, lora=None, to_one_expert=False, **sizes):
    """Returns the gradient and the trained tokens' log-probs, and the compiled program's text."""
    mesh = make_mesh(**{"fsdp": 1} | sizes)
    arch, params = load(folder, mesh)
    if to_one_expert:
        bias = params["layers"]["router_bias"]
        params["layers"]["router_bias"] = bias + 50 * (np.arange(bias.shape[1]) == 3)
    attention = BlockwiseAttention(16)
    if windowed:
        attention = WindowedAttention(STAND_INS, mesh, heads_axis(arch, mesh), 160, block=32)
    grouped = marking_ungrouped(plain.grouped)
    settings = PassSettings(
        arch, VOCAB, attention=attention, logit_rows=8, lora=lora, grouped=grouped
    )
    learner = Learner(settings, Optimizer(), mesh, [PACK])
    base = None
    if lora:
        base, shapes = params, learner.programs.state_layout.params
        rng = np.random.default_rng(0)
        params = jax.tree.map(
            lambda x: jax.device_put(rng.normal(0, 0.1, x.shape).astype("f"), x.sharding), shapes
        )
    targets = forked_targets()
    known = {t.call: np.full(len(t.call.reply.ids), -5.0) for t in targets}
    batch = learner.prepare(targets, known)
    grads, _ = learner.gradient(params, batch, base)
    log_probs = np.sort(np.concatenate([pack.real_rows(pack.log_probs[0]) for pack in batch]))
    arguments = (True, params, grads, batch[0].pack, batch[0].inputs, base, None)
    return jax.device_get((grads, log_probs)), learner.programs.accumulate.lower(*arguments)


@cache
def on_one_device(folder, **options):
    return gradient(folder, **options)[0]


def assert_same(ours, expected):
    for (path, leaf), exact in zip(
        jax.tree.leaves_with_path(ours), jax.tree.leaves(expected), strict=True
    ):
        assert np.linalg.norm(leaf - exact) <= 1e-5 * np.linalg.norm(exact), path


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen3", {"fsdp": 2, "context": 4}),
        ("qwen3", {"data": 2, "context": 2, "tensor": 2, "windowed": True}),
        ("gpt_oss", {"fsdp": 2, "expert": 4}),
        ("gpt_oss", {"expert": 2, "context": 2, "tensor": 2, "windowed": True}),
        pytest.param("qwen3_5_moe", {"expert": 4, "context": 2}, marks=pytest.mark.slow),
        pytest.param("gemma4_moe", {"expert": 2, "context": 4}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_eight_devices_give_the_gradient_of_one(folder_of, family, sizes):
    assert_same(gradient(folder_of(family), **sizes)[0], on_one_device(folder_of(family)))


@pytest.mark.long
def test_no_token_is_dropped_when_all_go_to_one_expert(tmp_path):
    folder = write_checkpoint(tmp_path, "gpt_oss", {"num_experts_per_tok": 1})
    (grads, log_probs), _ = gradient(folder, to_one_expert=True, expert=4, context=2)
    assert grads["layers"]["expert_up"].any((0, 2, 3)).tolist() == [False, False, False, True]
    assert_same((grads, log_probs), on_one_device(folder, to_one_expert=True))


@pytest.mark.long
def test_adapters_on_spread_experts_get_the_gradient_and_no_expert_is_gathered(folder_of):
    folder = folder_of("gpt_oss")
    ours, lowered = gradient(folder, lora=ON_EXPERTS, fsdp=2, expert=4)
    assert_same(ours, on_one_device(folder, lora=ON_EXPERTS))
    program = Program(lowered.compile().as_text())
    gathers = (line for line, _ in program.walk() if line.collective == "all-gather")
    shapes = {array.shape for line in gathers for array in program.exchanged(line)}
    of_experts = {shape[:-2] for shape in shapes if len(shape) > 2 and shape[-2:] == (32, 32)}
    assert {np.prod(lead) for lead in of_experts} == {1}  # Its own, from the other `fsdp` shard.


@pytest.mark.long
def test_a_run_with_long_calls_resumes_on_another_mesh(folder_of, tmp_path):
    config = run_config(folder_of("qwen3_moe"), **{"learner.pack_tokens": [64]})
    ja.train(config, tmp_path / "alone")
    ja.train(config, tmp_path / "run", {"steps": 1, "mesh": {"context": 4}})
    ja.train(config, tmp_path / "run", {"mesh": {"expert": 2, "context": 2}})
    assert all(line["log_prob_gap/max"] < 1e-3 for line in lines(tmp_path / "run/metrics.jsonl"))
    spread, alone = (weights(tmp_path / name) for name in ("run", "alone"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-3), spread, alone)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("qwen3_moe", {"mesh.expert": 4}, "must divide the model's 6 experts"),
        ("qwen3", {"mesh.expert": 2}, "the model has no experts"),
        ("qwen3", {"mesh.context": 3}, "power of two"),
        ("qwen3", {"mesh.context": 8}, "the 4 attention heads"),
        ("qwen3_5", {"mesh.context": 4}, "the 2 key heads of a recurrent layer"),
        ("qwen3", {"lora": {"rank": 2, "targets": ["q", "experts"]}}, "the model has none"),
    ],
)
def test_what_cannot_be_spread_is_refused(folder_of, family, changes, named):
    with pytest.raises(ja.UserError, match=named):
        ja.Trainer.from_recipe(run_config(folder_of(family)), changes)
