"""The newer families through the sampler, the packed update and a whole run."""

import json

import jax
import numpy as np
import pytest

import jaxagents as ja
from jaxagents.credit.table import Target
from jaxagents.models.decoder import param_shapes
from jaxagents.models.families import read_architecture
from jaxagents.models.kernels.undefined import STAND_INS
from jaxagents.models.lora import PROJECTIONS
from jaxagents.models.rope import read_rope
from jaxagents.models.sharding import heads_axis, make_mesh
from jaxagents.models.windowed_attention import WindowedAttention
from tests.checkpoints import (
    NEWER,
    load,
    our_logits,
    reference_logits,
    reference_model,
    write_checkpoint,
)
from tests.learning.test_gradient import assert_matches_plain, random_targets
from tests.quick import lines, weights
from tests.sampling.test_sampler import (
    assert_scored_as_by_transformers,
    complete,
    make_sampler,
    uneven_requests,
)
from tests.scripted import call

IDS = list(range(40, 88))
SHARDED = pytest.param((1, 2, 2), marks=pytest.mark.slow, id="sharded")
on_both_meshes = pytest.mark.parametrize("mesh", [pytest.param((1, 1, 1), id="alone"), SHARDED])


@pytest.fixture(scope="module", params=NEWER)
def folder(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


@on_both_meshes
@pytest.mark.parametrize("path", ["paged", "portable"])
@pytest.mark.long
def test_shared_prefixes_in_pages_are_sampled_as_by_transformers(folder, mesh, path):
    requests = uneven_requests(30)
    completions = complete(make_sampler(folder, mesh, path, decode_rows=(8,)), requests)
    assert_scored_as_by_transformers(reference_model(folder), requests, completions)


@on_both_meshes
@pytest.mark.long
def test_a_forked_trie_gives_the_gradient_of_separate_sequences(folder, mesh, tmp_path):
    # These fork inside a recurrent layer's chunks, at their ends, and right after each other.
    stem = np.random.default_rng(0).integers(0, 256, 150).tolist()
    forks = [call(prompt=[*stem[:n], 1], ids=[3, 4, 5]) for n in (149, 128, 127, 64, 30, 29, 2)]
    targets = random_targets(5, 8) + [Target(one, 1.0, 0.1, 0.1, 0.1, 0.1) for one in forks]
    settings = {}
    if mesh != (1, 1, 1):
        devices = make_mesh(*mesh)
        axis = heads_axis(load(folder)[0], devices)
        settings["attention"] = WindowedAttention(STAND_INS, devices, axis, 160, block=32)
    assert_matches_plain(folder, tmp_path, targets, mesh, [256], **settings)


async def solo(team, task):
    return await team.ask("writer", task.question)


def run_config(folder, **overrides):
    return {
        "model.name": str(folder),
        "team": solo,
        "reward": lambda episode, task: sum(episode.result.ids) % 7,
        "data.train": [ja.Task("a long way round " * n) for n in (1, 2)],
        "role": {"max_prompt_tokens": 60, "max_tokens": 4},
        "rollout.tasks": 2,
        "steps": 2,
        "optimizer.learning_rate": 0.01,
        "sampler": {"decode_rows": [8], "prefill_tokens": [64], "pool_tokens": 512},
        "learner.pack_tokens": [256],
        "mesh.fsdp": 1,
    } | overrides


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"fsdp": 1}, {"fsdp": 2, "tensor": 2}], ids=["alone", "sharded"])
def test_lora_trains_and_its_exports_load_in_transformers_and_peft(folder, mesh, tmp_path):
    from peft import PeftModel

    lora = {"rank": 2, "targets": [*PROJECTIONS, *["experts"] * bool(load(folder)[0].experts)]}
    trained = ja.train(run_config(folder), tmp_path / "run", {"lora": lora, "mesh": mesh})
    assert all(line["log_prob_gap/max"] < 1e-3 for line in lines(tmp_path / "run/metrics.jsonl"))
    trained.export(tmp_path / "merged")
    trained.export(tmp_path / "adapter", adapter=True)
    arch, start = load(folder)
    merged = jax.device_put(weights(tmp_path / "run"), jax.tree.map(lambda x: x.sharding, start))
    ours = our_logits(arch, merged, IDS)
    assert np.abs(ours - reference_logits(reference_model(folder), IDS)).max() > 0.01
    with_peft = PeftModel.from_pretrained(reference_model(folder), tmp_path / "adapter")
    for model in (reference_model(tmp_path / "merged"), with_peft):
        np.testing.assert_allclose(reference_logits(model, IDS), ours, atol=2e-4)


@pytest.mark.long
def test_heads_too_large_for_a_kernel_take_the_portable_path_beside_it(tmp_path, monkeypatch):
    sizes = set()

    def noting(kernel):
        return lambda q, *others: sizes.add((kernel, q.shape[-1])) or kernel(q, *others)

    masked, paged = STAND_INS.masked, STAND_INS.paged
    small = STAND_INS._replace(masked=noting(masked), paged=noting(paged), largest_head=8)
    monkeypatch.setattr("jaxagents.backends.cpu.backend.STAND_INS", small)
    config = run_config(write_checkpoint(tmp_path / "model", "gemma4_moe"), steps=1)
    trainer = ja.Trainer.from_recipe(config, {"backend": "accelerator"})
    batch = trainer.annotate(trainer.roll_out())
    assert trainer.update(batch, dict.fromkeys(batch.calls, 1.0))["log_prob_gap/max"] < 1e-3
    assert sizes == {(masked, 8), (paged, 8)}


@pytest.mark.parametrize("name", ["Qwen3.5-35B-A3B", "gpt-oss-20b", "gemma-4-26B-A4B"])
def test_a_published_config_has_the_weights_that_transformers_gives_it(real_data, name):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = real_data / "configs" / name
    arch = read_architecture(json.loads((folder / "config.json").read_text()))
    config = AutoConfig.from_pretrained(folder).get_text_config()
    assert arch == read_architecture(json.loads(config.to_json_string(use_diff=False)))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    scalars = sum(name.endswith("layer_scalar") for name, _ in model.named_buffers())
    ours = sum(leaf.size for leaf in jax.tree.leaves(param_shapes(arch)))
    assert ours == model.num_parameters() + scalars


@pytest.mark.parametrize("key", ["hidden_size_per_layer_input", "num_kv_shared_layers"])
def test_the_small_gemma_4s_are_refused_by_name(key):
    with pytest.raises(ja.UserError, match=key):
        read_architecture({"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, key: 4})


def test_a_config_that_leaves_out_most_keys_reads_as_transformers_fills_it():
    from transformers import AutoConfig

    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    terse = read_architecture({"model_type": "gemma3", "text_config": text})
    filled = AutoConfig.for_model("gemma3", text_config=text).to_json_string(use_diff=False)
    assert terse == read_architecture(json.loads(filled))
    assert [kind.window for kind in terse.kinds[4:7]] == [1024, 0, 1024]


@pytest.mark.parametrize(
    "more", [{}, {"beta_fast": 8, "truncate": False}, {"mscale": 1.0, "mscale_all_dim": 0.5}]
)
def test_yarn_as_a_model_card_turns_it_on(more):
    from transformers import Qwen3Config
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
    given = {"rope_theta": 1e6, "rope_scaling": scaling | more, "max_position_embeddings": 40_960}
    rope = read_rope(given, 128)
    frequencies, gain = ROPE_INIT_FUNCTIONS["yarn"](config := Qwen3Config(**given))
    np.testing.assert_allclose(rope.frequencies, frequencies, rtol=1e-5)
    assert rope.gain == pytest.approx(gain)
    assert read_architecture(config.to_dict()).max_positions == 131_072
