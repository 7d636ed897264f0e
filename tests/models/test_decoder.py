import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxagents.models.checkpoints.saving import save_weights
from jaxagents.models.families import read_architecture
from jaxagents.models.rope import read_rope
from jaxagents.models.sharding import make_mesh
from jaxagents.support.hub import model_folder, read_json
from jaxagents.types.errors import UserError
from tests.checkpoints import (
    FAMILIES,
    LLAMA3_ROPE,
    VARIANTS,
    load,
    our_logits,
    reference_logits,
    reference_model,
    write_checkpoint,
)

IDS = np.random.default_rng(0).integers(0, 256, 136).tolist()


@pytest.mark.parametrize("family", FAMILIES | VARIANTS)
def test_logits_match_transformers(family, tmp_path):
    write_checkpoint(tmp_path, family)
    expected = reference_logits(reference_model(tmp_path), IDS)
    # With recurrent layers, one ulp of noise in the weights moves transformers' own logits by 6e-5.
    tolerance = 3e-4 if family.startswith("qwen3_5") else 1e-4
    assert np.abs(our_logits(*load(tmp_path), IDS) - expected).max() < tolerance


@pytest.mark.long
def test_logits_of_smollm2_match_transformers(smollm):
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(smollm).encode("The river rose all night. " * 8)[:48]
    expected = reference_logits(reference_model(smollm), ids)
    assert np.abs(our_logits(*load(smollm), ids) - expected).max() < 1e-3


@pytest.mark.parametrize("mesh", [(1, 4, 1), (2, 2, 2), (1, 1, 8), (1, 1, 3)])
@pytest.mark.long
def test_any_mesh_gives_the_same_logits_even_if_it_divides_no_heads_or_vocabulary(checkpoint, mesh):
    sharded = our_logits(*load(checkpoint, make_mesh(*mesh)), IDS)
    assert np.abs(sharded - our_logits(*load(checkpoint), IDS)).max() < 1e-4


def test_weights_are_loaded_already_sharded(checkpoint):
    _, params = load(checkpoint, make_mesh(1, 4, 2))
    gate = params["layers"]["gate"]
    assert gate.addressable_shards[0].data.size == gate.size // 8


def test_a_mesh_that_is_too_large_is_refused_with_valid_ones():
    with pytest.raises(UserError, match=r"needs 16 devices.*1x8x1.*2x2x2"):
        make_mesh(4, 4, 1)


@pytest.mark.parametrize("spelling", ["old", "new"])
def test_rope_is_read_in_both_spellings(spelling):
    def config(scaling):
        if spelling == "old":
            return {"rope_theta": 500_000, "rope_scaling": scaling}
        return {"rope_parameters": {**(scaling or {}), "rope_theta": 500_000}}

    plain = [1, 0.0376060, 0.00141421, 5.31830e-5]
    np.testing.assert_allclose(read_rope(config(None), 8).frequencies, plain, rtol=1e-5)
    llama3 = {**LLAMA3_ROPE, "original_max_position_embeddings": 8192}
    del llama3["rope_theta"]
    assert read_rope(config(llama3), 8).frequencies[-1] == pytest.approx(6.64787e-6, rel=1e-5)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported; use gemma3, .*qwen3_moe"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"model_type": "qwen3", "layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ({"hidden_act": "gelu"}, "gelu"),
    ],
)
def test_what_the_decoder_cannot_do_is_refused(checkpoint, change, named):
    with pytest.raises(UserError, match=named):
        read_architecture(read_json(checkpoint / "config.json") | change)


@pytest.mark.parametrize(
    ("name", "tensor", "problem"),
    [
        ("model.layers.1.self_attn.q_proj.bias", np.ones(32, np.float32), "unused"),
        ("model.layers.0.mlp.up_proj.weight", None, "lacks"),
        ("model.norm.weight", np.ones(31, np.float32), "shape"),
    ],
)
def test_a_tensor_too_many_or_too_few_is_named(checkpoint, tmp_path, name, tensor, problem):
    tensors = load_file(checkpoint / "model.safetensors") | {name: tensor}
    save_file({k: v for k, v in tensors.items() if v is not None}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((checkpoint / "config.json").read_text())
    with pytest.raises(UserError, match=f"{problem}.*{name}"):
        load(tmp_path)


def test_sharded_files_follow_their_index(checkpoint, tmp_path):
    write_checkpoint(tmp_path, "llama", max_shard_size="20KB")
    assert len(set(read_json(tmp_path / "model.safetensors.index.json")["weight_map"].values())) > 2
    save_file({"model.norm.weight": np.zeros(32, np.float32)}, tmp_path / "model.safetensors")
    jax.tree.map(np.testing.assert_array_equal, load(tmp_path)[1], load(checkpoint)[1])


def test_transformers_loads_weights_saved_in_several_files(checkpoint, tmp_path):
    arch, params = load(checkpoint)
    save_weights(params, arch, tmp_path, file_bytes=40_000)
    (tmp_path / "config.json").write_text((checkpoint / "config.json").read_text())
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    saved, original = (reference_logits(reference_model(f), IDS) for f in (tmp_path, checkpoint))
    np.testing.assert_array_equal(saved, original)


def test_a_pickle_is_not_loaded(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    (tmp_path / "pytorch_model.bin").write_bytes(b"")
    with pytest.raises(UserError, match="Pickled"):
        model_folder(str(tmp_path))
