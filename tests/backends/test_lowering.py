"""The real GPU and TPU programs, lowered for devices that are not here.

CI runs these on the oldest JAX that can be installed, and `make test-newest` on the newest.
"""

import json
import re

import pytest

from jaxagents.backends.backend import Backend
from jaxagents.backends.compiling import traced_programs
from jaxagents.backends.placement import Placement
from jaxagents.config.recipes import build_config
from jaxagents.models.families import read_architecture, text_config
from jaxagents.models.sharding import make_mesh
from tests.paper_models import MODEL_OF, QWEN3_5_9B, QWEN3_30B_A3B

LAYERS, PACK = 2, 32_768
KERNEL = {"cuda": "@__cudnn$fmha", "tpu": "@tpu_custom_call"}


def lowered(platform, mesh, overrides, shape=MODEL_OF["0.6b"], layers=LAYERS):
    arch = read_architecture(shape | {"num_hidden_layers": layers})
    backend = Backend("gpu" if platform == "cuda" else "tpu", 60 << 30, present=False)
    placement = Placement(build_config("mhgpo", overrides), arch, make_mesh(*mesh), backend, ())
    assert max(placement.pack_tokens) == PACK
    return {
        name: traced.lower(lowering_platforms=(platform,)).as_text()
        for name, traced in traced_programs(placement)
    }


@pytest.fixture(autouse=True)
def cudnn_version(monkeypatch):
    # JAX asks the installed cuDNN, and here there is none.
    name = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
    monkeypatch.setattr(name, lambda: 91_900)


@pytest.mark.parametrize("platform", KERNEL)
@pytest.mark.parametrize(("mesh", "rank"), [((1, 1, 1), 0), ((1, 2, 2), 8)])
def test_every_program_calls_the_fused_kernels(platform, mesh, rank):
    programs = lowered(platform, mesh, {"lora.rank": rank})
    for name, text in programs.items():
        assert KERNEL[platform] in text, name
    for text in (programs["prefill"], programs["decode"]):
        donated = text.count("tf.aliasing_output") + text.count("jax.buffer_donor")
        assert donated == 2 * LAYERS  # The pool.
    backward = "SoftmaxBackward" if platform == "cuda" else "splash_mha_dkv"
    calls = [line for line in programs["gradient"].splitlines() if backward in line]
    assert calls
    if platform == "cuda":  # The queries', keys' and values' gradients and a workspace: no mask's.
        assert {line.rpartition("->")[2].count("tensor<") for line in calls} == {4}
    assert not re.search(rf"[<x]{PACK}x{PACK}x", programs["gradient"])


def test_without_fused_attention_no_program_calls_a_kernel():
    programs = lowered("cuda", (1, 1, 1), {"model.fused_attention": False})
    assert not any(KERNEL["cuda"] in text for text in programs.values())
    assert not re.search(rf"[<x]{PACK}x{PACK}x", programs["gradient"])


@pytest.mark.parametrize("platform", KERNEL)
def test_portable_sampling_has_no_loop_in_a_layer_and_no_sort_for_top_p(platform):
    cut = {"model.fused_attention": False, "role.top_p": 0.95, "role.top_k": 50}
    programs = lowered(platform, (1, 1, 1), cut)
    assert "stablehlo.while" not in programs["prefill"]
    layer = programs["decode"].partition("func.func private @_layer")[2].partition("func.func")[0]
    assert "stablehlo.gather" in layer
    assert programs["decode"].count("stablehlo.while") == 3  # The steps, and each cut's search.
    assert not re.search("stablehlo.sort|top_k", re.sub(r"loc\(.*", "", programs["decode"]))


def test_a_tpu_gets_ragged_products_whose_rows_do_not_grow_with_the_experts():
    def rows(total):
        programs = lowered(
            "tpu", (1, 2, 2), {"lora.rank": 8}, QWEN3_30B_A3B | {"num_experts": total}
        )
        found = [re.findall(r"ragged_dot.* : \(tensor<(\w+)>", text) for text in programs.values()]
        assert all(len(some) >= 3 for some in found)
        return found

    assert rows(32) == rows(128)


@pytest.mark.slow
def test_a_hybrid_lowers_for_a_tpu():
    # Two periods, as a prefill needs only the keys and values of its last layer.
    shape = QWEN3_5_9B | {"full_attention_interval": 2}
    programs = lowered("tpu", (1, 2, 2), {"lora.rank": 8}, shape, layers=4)
    assert all(KERNEL["tpu"] in text for text in programs.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layers", "sizes"),
    [
        ("Qwen3.5-35B-A3B", 8, {"expert": 4, "tensor": 2}),
        ("gpt-oss-20b", 2, {"expert": 4, "tensor": 2}),
        ("gemma-4-26B-A4B", 6, {"expert": 4, "tensor": 2}),
        ("Qwen3-8B", 2, {"context": 4, "tensor": 2}),
    ],
    ids=str,
)
def test_spread_experts_and_long_calls_lower_for_a_tpu(real_data, name, layers, sizes):
    shape = text_config(json.loads((real_data / "configs" / name / "config.json").read_text()))
    shape |= {"num_hidden_layers": layers, "layer_types": shape.get("layer_types", [])[:layers]}
    changes = {"lora.rank": 8}
    if "context" in sizes:
        yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
        shape["rope_scaling"] = yarn
        changes["role"] = {"max_prompt_tokens": 126_976, "max_tokens": 4096}
    backend, mesh = Backend("tpu", 90 << 30, present=False), make_mesh(fsdp=1, **sizes)
    config = build_config("search_r1", changes)
    placement = Placement(config, read_architecture(shape), mesh, backend, ())
    programs = {
        program: traced.lower(lowering_platforms=("tpu",)).as_text()
        for program, traced in traced_programs(placement)
    }
    assert KERNEL["tpu"] in programs["prefill"] and KERNEL["tpu"] in programs["decode"]
    assert ("all_to_all" if "context" in sizes else "ragged_dot") in programs["gradient"]
