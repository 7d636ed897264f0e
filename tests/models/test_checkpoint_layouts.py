"""Checkpoints with fused experts or a vision tower load, and their adapters go back onto them."""

import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxagents as ja
from jaxagents.models.checkpoints.saving import save_adapter
from jaxagents.models.lora import PROJECTIONS, Lora, init_adapter, merged
from jaxagents.models.sharding import make_mesh
from jaxagents.support.hub import read_json
from tests.checkpoints import (
    load,
    our_logits,
    reference_logits,
    reference_model,
    write_checkpoint,
    write_tokenizer,
)
from tests.models.test_families import IDS, run_config

EXPERTS = "model.layers.1.mlp.experts"
SMALL_TOWER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 4}
ONE_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 64}
WITH_VISION = {
    "gemma3": ("gemma3", ONE_LAYER),
    "mistral3": ("mistral", ONE_LAYER | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_5": ("qwen3_5", {"depth": 1, "num_heads": 1, "out_hidden_size": 32}),
    "qwen3_5_moe": ("qwen3_5_moe", {"depth": 1, "num_heads": 1, "out_hidden_size": 32}),
    "gemma4": ("gemma4_moe", {"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}),
}


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fused")
    write_checkpoint(folder, "qwen3_moe", save_original_format=False)
    assert f"{EXPERTS}.gate_up_proj" in load_file(folder / "model.safetensors")
    return folder


def test_fused_experts_give_the_logits_of_transformers(fused):
    expected = reference_logits(reference_model(fused), IDS)
    np.testing.assert_allclose(our_logits(*load(fused), IDS), expected, atol=2e-4)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_half_moe"])
def test_fused_experts_in_bfloat16_files_load_into_the_same_shards(family, tmp_path):
    import torch

    model = reference_model(write_checkpoint(tmp_path / "source", family)).to(torch.bfloat16)
    model.save_pretrained(tmp_path / "apart")
    model.save_pretrained(tmp_path / "fused", save_original_format=False, max_shard_size="20KB")
    files = read_json(tmp_path / "fused/model.safetensors.index.json")["weight_map"]
    assert f"{EXPERTS}.gate_up_proj" in files
    sharded = load(tmp_path / "fused", make_mesh(1, 2, 2))[1]
    jax.tree.map(np.testing.assert_array_equal, sharded, load(tmp_path / "apart")[1])


def test_transposed_or_repeated_experts_are_refused_by_name(fused, tmp_path):
    tensors = load_file(fused / "model.safetensors")
    down = tensors[f"{EXPERTS}.down_proj"]
    faults = {
        r"fused experts of shape \[6, 16, 32\] in .*down_proj.* is \[6, 32, 16\]": {
            f"{EXPERTS}.down_proj": down.swapaxes(1, 2).copy()
        },
        "both fused and one by one": {f"{EXPERTS}.0.down_proj.weight": down[0]},
    }
    shutil.copy(fused / "config.json", tmp_path)
    for message, change in faults.items():
        save_file(tensors | change, tmp_path / "model.safetensors")
        with pytest.raises(ja.UserError, match=message):
            load(tmp_path)


def write_with_vision(folder, model_type, **save_options):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    family, tower = WITH_VISION[model_type]
    text = read_json(write_checkpoint(folder / "text", family) / "config.json")
    text["pad_token_id"] = 0  # Gemma 4 puts it in place of an image's tokens.
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=SMALL_TOWER | tower)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for tensor in model.parameters():
        tensor.data.normal_(0, 0.2)
    model.save_pretrained(whole := write_tokenizer(folder / "whole"), **save_options)
    assert any("vis" in name for name in load_file(whole / "model.safetensors"))
    return whole


def multimodal_model(folder):
    from transformers import AutoModelForImageTextToText

    return AutoModelForImageTextToText.from_pretrained(folder).eval()


def with_adapter(model, folder):
    """Has peft load an adapter, and checks that it adapts exactly the modules that are stored."""
    from peft import PeftConfig, PeftModel

    model = PeftModel(model, PeftConfig.from_pretrained(folder))
    loaded = model.load_adapter(folder, "default")
    assert (loaded.missing_keys, loaded.unexpected_keys) == ([], [])
    adapted = [name for name, _ in model.named_parameters() if "lora_" in name]
    assert len(adapted) == len(load_file(folder / "adapter_model.safetensors"))
    assert not [name for name in adapted if "vis" in name or "projector" in name]
    return model.eval()


def write_random_adapter(checkpoint, folder, targets=PROJECTIONS, vision=False):
    """Returns our logits with that adapter."""
    arch, base = load(checkpoint)
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: init_adapter(arch, Lora(2, targets), jax.random.key(0)))
    adapter = jax.tree.map(lambda leaf: random.normal(0, 0.2, leaf.shape).astype("f4"), shapes)
    save_adapter(adapter, arch, folder, str(checkpoint), vision)
    return our_logits(arch, merged(base, adapter, arch.adapter_scale), IDS)


@pytest.mark.parametrize("model_type", WITH_VISION)
def test_an_adapter_goes_onto_a_checkpoint_with_a_vision_tower(model_type, tmp_path):
    from peft import AutoPeftModel, AutoPeftModelForCausalLM, PeftModel

    whole = write_with_vision(tmp_path, model_type, save_original_format=False)
    ours = write_random_adapter(whole, tmp_path, vision=True)
    assert np.abs(ours - reference_logits(multimodal_model(whole), IDS)).max() > 0.01
    models = [
        with_adapter(multimodal_model(whole), tmp_path),
        AutoPeftModel.from_pretrained(tmp_path),
        AutoPeftModelForCausalLM.from_pretrained(tmp_path),
    ]
    if model_type == "qwen3_5":
        renamed = {"model.language_model": "model"}
        with pytest.warns(UserWarning, match="no modules were excluded"):
            text_model = reference_model(whole)
            models.append(PeftModel.from_pretrained(text_model, tmp_path, key_mapping=renamed))
    for model in models:
        np.testing.assert_allclose(reference_logits(model, IDS), ours, atol=2e-4)


@pytest.mark.parametrize("targets", [PROJECTIONS, ("up",)], ids=["all", "up"])
def test_an_adapter_on_the_dense_layers_of_a_mixture_leaves_its_experts_alone(targets, tmp_path):
    checkpoint = write_checkpoint(tmp_path / "model", "qwen3_half_moe")
    ours = write_random_adapter(checkpoint, tmp_path, targets)
    theirs = reference_logits(with_adapter(reference_model(checkpoint), tmp_path), IDS)
    np.testing.assert_allclose(theirs, ours, atol=2e-4)


@pytest.mark.parametrize("family", ["qwen3_half_moe", "qwen3_5_moe", "gpt_oss", "gemma4_moe"])
def test_peft_loads_an_adapter_on_experts(family, tmp_path):
    checkpoint = write_checkpoint(tmp_path / "model", family)
    ours = write_random_adapter(checkpoint, tmp_path, ("q", "up", "experts"))
    theirs = reference_logits(with_adapter(reference_model(checkpoint), tmp_path), IDS)
    np.testing.assert_allclose(theirs, ours, atol=2e-4)


@pytest.mark.parametrize("model_type", WITH_VISION)
def test_a_run_exports_its_text_model_and_an_adapter_for_the_whole(model_type, tmp_path, capsys):
    whole = write_with_vision(tmp_path, model_type)
    ja.train(run_config(whole, steps=0), tmp_path / "run", {"lora.rank": 2})
    assert "also holds a vision tower" in capsys.readouterr().err
    original = multimodal_model(whole)
    shutil.rmtree(whole)  # The run's folder alone must tell what the checkpoint was.
    trained = ja.load(tmp_path / "run")
    trained.export(tmp_path / "merged")
    exported = reference_logits(reference_model(tmp_path / "merged"), IDS)
    np.testing.assert_allclose(exported, reference_logits(original, IDS), atol=1e-5)
    trained.export(tmp_path / "adapter", adapter=True)
    adapted = with_adapter(original, tmp_path / "adapter")
    assert adapted.peft_config["default"].base_model_name_or_path == str(whole)
