"""FP8 and MXFP4 checkpoints load as the weights that transformers makes of them."""

import json
import tracemalloc
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxagents as ja
from jaxagents.models.checkpoints import loading
from jaxagents.models.families import read_architecture
from jaxagents.models.sharding import make_mesh
from jaxagents.support.hub import read_json
from tests.checkpoints import load, our_logits, reference_logits, reference_model, write_checkpoint
from tests.models.test_families import IDS, run_config

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 16]}


def rewrite(folder, tensors, quantisation):
    from safetensors.torch import save_file

    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
    config = read_json(folder / "config.json") | {"quantization_config": quantisation}
    (folder / "config.json").write_text(json.dumps(config))


def in_fp8(folder):
    """Quantises the layers' projections with transformers' own code."""
    from safetensors.torch import load_file
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=FP8["weight_block_size"])
    quantise = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert
    tensors = load_file(folder / "model.safetensors")
    tensors |= quantise({name: x for name, x in tensors.items() if "_proj" in name})
    assert any("experts" in name and name.endswith("scale_inv") for name in tensors)
    rewrite(folder, tensors, FP8)
    return folder


def in_mxfp4(folder):
    """Gives the experts random bytes, so that every 4-bit number occurs."""
    import torch
    from safetensors.torch import load_file

    tensors = load_file(folder / "model.safetensors")
    torch.manual_seed(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 125, groups, dtype=torch.uint8)
    rewrite(folder, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": []})
    return folder


def dequantised_by_transformers(folder):
    import torch
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

    method = read_json(folder / "config.json")["quantization_config"]["quant_method"]
    config = (FineGrainedFP8Config if method == "fp8" else Mxfp4Config)(dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=config
    )
    return model.float().eval()


@pytest.fixture(scope="module", params=["fp8", "mxfp4"])
def quantised(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "fp8":
        return in_fp8(write_checkpoint(folder, "qwen3_moe"))
    return in_mxfp4(write_checkpoint(folder, "gpt_oss"))


def test_the_logits_are_those_of_the_dequantised_weights(quantised):
    expected = reference_logits(dequantised_by_transformers(quantised), IDS)
    np.testing.assert_allclose(our_logits(*load(quantised), IDS), expected, atol=2e-4)


def test_shards_that_cut_through_blocks_and_come_a_layer_at_a_time(quantised, monkeypatch):
    whole = load(quantised)[1]
    monkeypatch.setattr(loading, "_WHOLE_STACK", 2000)
    sharded = load(quantised, make_mesh(1, 2, 2, expert=2))[1]
    jax.tree.map(np.testing.assert_array_equal, sharded, whole)
    experts = sharded["layers"]["expert_up"]
    assert experts.addressable_shards[0].data.size == experts.size // 8


def test_fused_experts_in_fp8_load_as_those_that_are_apart(tmp_path):
    apart = in_fp8(write_checkpoint(tmp_path / "apart", "qwen3_moe"))
    fused = in_fp8(write_checkpoint(tmp_path / "fused", "qwen3_moe", save_original_format=False))
    jax.tree.map(np.testing.assert_array_equal, load(fused)[1], load(apart)[1])


def test_the_host_holds_little_more_than_the_largest_tensor(tmp_path, monkeypatch):
    wide = {"num_hidden_layers": 8, "hidden_size": 256, "intermediate_size": 256}
    folder = in_mxfp4(write_checkpoint(tmp_path, "gpt_oss", wide | {"num_local_experts": 8}))
    largest = 4 * 8 * 256 * 512  # One layer's gate and up matrices, in float32.
    monkeypatch.setattr(loading, "_WHOLE_STACK", largest // 4)
    load(folder)  # Compiling takes memory of its own.
    tracemalloc.start()
    params = load(folder)[1]
    held, peak = tracemalloc.get_traced_memory()  # A CPU may use a NumPy array as its buffer.
    tracemalloc.stop()
    assert sum(x.nbytes for x in jax.tree.leaves(params)) > 12 * largest
    assert peak - held < 1.2 * largest
    assert held < largest


@pytest.mark.parametrize(
    ("change", "named"),
    [(None, "is quantised, and the checkpoint lacks its scales"), ((1, 3), "for each block")],
)
def test_scales_that_are_missing_or_misshapen_are_refused(tmp_path, change, named):
    import torch
    from safetensors.torch import load_file

    tensors = load_file(in_fp8(write_checkpoint(tmp_path, "qwen3_moe")) / "model.safetensors")
    del tensors[name := "model.layers.0.self_attn.q_proj.weight_scale_inv"]
    rewrite(tmp_path, tensors | ({name: torch.ones(change)} if change else {}), FP8)
    with pytest.raises(ja.UserError, match=named):
        load(tmp_path)


def test_another_method_is_refused_by_name():
    with pytest.raises(ja.UserError, match=r"'awq'\. Only fp8 and mxfp4"):
        read_architecture({"model_type": "qwen3", "quantization_config": {"quant_method": "awq"}})


@pytest.mark.long
def test_an_export_says_that_it_is_not_quantised(quantised, tmp_path):
    still = {"steps": 1, "optimizer.learning_rate": 1e-12}
    ja.train(run_config(quantised, **still), tmp_path / "run").export(tmp_path / "export")
    assert "quantization_config" not in read_json(tmp_path / "export/config.json")
    logits = reference_logits(reference_model(tmp_path / "export"), IDS)
    np.testing.assert_allclose(logits, our_logits(*load(quantised), IDS), atol=2e-4)
