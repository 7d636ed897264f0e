"""What the CUDA compiler makes of the real programs. `make test-compile` runs these."""

import json
import math
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from jaxagents.backends.backend import Backend
from jaxagents.backends.compiling import traced_programs
from jaxagents.backends.hlo import Program
from jaxagents.backends.offline import absent_devices, compile_offline
from jaxagents.backends.placement import Placement
from jaxagents.cli import main
from jaxagents.cli.bench.shapes import QWEN3_1_7B
from jaxagents.config.recipes import build_config
from jaxagents.models.families import read_architecture
from jaxagents.models.sharding import make_mesh
from tests.paper_models import MODEL_OF, QWEN3_5_9B, QWEN3_30B_A3B

pytestmark = pytest.mark.compiler
LAYERS = 3


@pytest.fixture(autouse=True)
def compiler():
    plugins = [find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)]
    assert any(plugins), "These need the extra `compile`: run make test-compile."


def compiled(program, devices, **overrides):
    arch = read_architecture(MODEL_OF["0.6b"] | {"num_hidden_layers": LAYERS})
    mesh = make_mesh(devices=absent_devices("h100", devices))
    placement = Placement(
        build_config("mhgpo", overrides), arch, mesh, Backend("gpu", 60 << 30, present=False), ()
    )
    return compile_offline(dict(traced_programs(placement))[program]), placement


@pytest.mark.parametrize(("program", "loops"), [("prefill", 0), ("decode", 1)])
def test_sampling_has_no_loop_in_a_layer_and_copies_no_pool(program, loops):
    done, placement = compiled(program, 1)
    steps = [one for one, _ in Program(done.as_text()).walk()]
    assert sum(one.operation in ("while", "conditional") for one in steps) == loops
    assert sum("__cudnn$fmha" in one.attributes for one in steps) >= LAYERS
    pool = placement.memory().rollout["kv_pool"]
    used = done.memory_analysis()
    assert used.alias_size_in_bytes == pytest.approx(pool, rel=0.01)
    assert used.temp_size_in_bytes < pool / LAYERS / 2  # One layer's keys.


def test_weights_are_gathered_in_bfloat16_twice_a_layer_and_the_head_once():
    done, placement = compiled("gradient", 8)
    program, arch = Program(done.as_text()), placement.arch
    in_layers = outside = 0
    for one, loops in program.walk():
        arrays = program.exchanged(one) if one.collective == "all-gather" else ()
        for array in (array for array in arrays if math.prod(array.shape) >= arch.width**2):
            assert array.dtype == "bf16"
            if arch.vocab in array.shape:
                assert not loops
                outside += array.bytes
            else:
                in_layers += array.bytes * math.prod(loop.trips for loop in loops)
    layer = arch.width * (2 * (arch.heads + arch.kv_heads) * arch.head_size + 3 * arch.mlp_width)
    assert 1 <= in_layers / (2 * layer * LAYERS) <= 2
    assert 1 <= outside / (2 * arch.vocab * arch.width) <= 2  # The head is the embedding too.


@pytest.mark.parametrize(("program", "loops"), [("prefill", 0), ("decode", 1)])
def test_portable_sampling_has_no_loop_in_a_layer_and_copies_no_pool(program, loops):
    done, placement = compiled(program, 1, **{"model.fused_attention": False})
    steps = [one for one, _ in Program(done.as_text()).walk()]
    assert sum(one.operation in ("while", "conditional") for one in steps) == loops
    assert not any("__cudnn$fmha" in one.attributes for one in steps)
    assert done.memory_analysis().temp_size_in_bytes < 1.2 * placement.memory().rollout["sampling"]


def test_the_portable_update_waits_for_the_host_only_between_chunks_of_logits():
    done, _ = compiled("gradient", 1, **{"model.fused_attention": False})
    assert loops_in(one for one, _ in Program(done.as_text()).walk()) == 1


def test_top_p_and_top_k_sort_nothing():
    done, _ = compiled("decode", 1, **{"role.top_p": 0.95, "role.top_k": 50})
    steps = [one for one, _ in Program(done.as_text()).walk()]
    targets = " ".join(re.findall(r'custom_call_target="(.*?)"', done.as_text()))
    assert not re.search("sort|topk|top_k|cub[^l]", targets, re.IGNORECASE)
    assert not any(one.operation in ("sort", "topk") for one in steps)
    assert loops_in(steps) == 1
    assert sum(one.trips == 8 for one in steps) == 2


@pytest.mark.parametrize(("flags", "most"), [([], 1.5), (["--portable"], 4)])
def test_decoding_moves_little_more_than_it_must(flags, most):
    script = Path(__file__).parents[2] / "benchmarks/decode_bytes.py"
    counted = json.loads(subprocess.check_output([sys.executable, script, *flags]))
    assert 1 < counted["times_the_floor"] <= most


@pytest.mark.parametrize("device", ["t4", "l4", "a100"])
def test_a_model_of_1_7b_with_lora_fits_each_of_colabs_gpus(device, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_1_7B))
    given = [f"--config.model.name={tmp_path}", "--config.lora.rank=16", "--devices=1"]
    assert main(["plan", "mhgpo:small", f"--device={device}", "--compile", *given]) == 0
    plan, *programs = map(json.loads, capsys.readouterr().out.splitlines())
    assert plan["dtype"] == ("float16" if device == "t4" else "bfloat16")
    assert [one["fused_attention"] for one in programs] == [device != "t4"] * 3
    assert all(one["peak_gb"] < 0.75 * plan["device_gb"] for one in programs)


def test_a_plan_compiles_and_its_arithmetic_is_near_the_compilers(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(MODEL_OF["mhgpo"] | {"num_hidden_layers": 4}))
    assert main(["plan", "mhgpo", f"--config.model.name={tmp_path}", "--compile"]) == 0
    plan, *programs = map(json.loads, capsys.readouterr().out.splitlines())
    assert [one["program"] for one in programs] == ["prefill", "decode", "gradient"]
    assert all(one["fits"] and one["fused_attention"] for one in programs)
    assert [bool(one["collective_gb"]) for one in programs] == [False, False, True]
    for one, phase in zip(programs, ("rollout", "rollout", "update"), strict=True):
        planned = sum(plan["always"].values()) + sum(plan[phase].values())
        assert one["peak_gb"] == pytest.approx(planned, rel=0.2)


def programs_of(shape, hopper=True, **overrides):
    config = build_config("mhgpo", {"lora.rank": 8} | overrides)
    mesh = make_mesh(fsdp=2, tensor=2, devices=absent_devices("h100", 4))
    backend = Backend("gpu", 60 << 30, present=False, is_hopper=hopper)
    return dict(traced_programs(Placement(config, read_architecture(shape), mesh, backend, ())))


def steps_of(traced):
    program = Program(compile_offline(traced).as_text())
    return program, [one for one, _ in program.walk()]


def loops_in(steps):
    """Those that wait for the host. Over so few tokens, XLA makes a fixed loop of a draw's sums."""
    loops = [one for one in steps if one.operation in ("while", "conditional")]
    return sum("known_trip_count" not in one.attributes for one in loops)


def products_in(program, steps):
    """Counted from shapes. A grouped kernel's rows are given, and each meets one expert."""
    total = 0
    for one in steps:
        if one.operation == "dot" or re.search("mosaic_gpu|cublas", one.attributes):
            arrays = [array for name in one.operands for array in program.named[name].results]
            left = next(array for array in arrays if len(array.shape) > 1)
            summed = re.search(r'lhs_contracting_dim[a-z"]*[=:][{[]([^]}]*)', one.attributes)
            axes = map(int, re.findall(r"\d+", summed[1])) if summed else [-1]
            total += math.prod(one.results[0].shape) * math.prod(left.shape[n] for n in axes)
    return total


@pytest.mark.parametrize("hopper", [True, False], ids=["kernel", "plain"])
def test_four_times_the_experts_take_few_more_products_and_decoding_gathers_none(hopper):
    # With little else in the model, nearly all products are the experts'.
    shape = QWEN3_30B_A3B | {"num_hidden_layers": 1, "vocab_size": 256, "num_attention_heads": 4}
    counts = []
    for total in (16, 64):
        programs = programs_of(shape | {"num_experts": total}, hopper)
        compiled = {name: steps_of(programs[name]) for name in ("decode", "gradient")}
        counts.append([products_in(*one) for one in compiled.values()])
        program, steps = compiled["decode"]
        assert loops_in(steps) == 1
        assert any("mosaic_gpu" in one.attributes for one in steps) == hopper
        assert program.collective_bytes()["all-gather"] < 2 * 768 * 2048  # One expert's matrix.
    assert counts[0][0] > 512 * 8 * 3 * 384 * 2048
    assert all(1 <= more / fewer <= 1.5 for fewer, more in zip(*counts, strict=True))


@pytest.mark.parametrize(
    "shape",
    [
        QWEN3_5_9B | {"num_hidden_layers": 2, "full_attention_interval": 2},
        MODEL_OF["0.6b"]
        | {"model_type": "mistral", "num_hidden_layers": 2, "sliding_window": 1024},
    ],
    ids=["hybrid", "window"],
)
def test_newer_layers_have_no_loop_and_copy_no_pool(shape):
    programs = programs_of(shape | {"vocab_size": 256})
    for name, loops in (("prefill", 0), ("decode", 1)):
        program, steps = steps_of(programs[name])
        assert loops_in(steps) == loops
        given = (
            one.results[0]
            for one in program.computations[program.entry]
            if one.operation == "parameter"
        )
        pools = {array for array in given if len(array.shape) > 3 and array.bytes > 2**27}
        assert pools
        assert not [one for one in steps if one.operation == "copy" and one.results[0] in pools]


@pytest.mark.parametrize("rank", [0, 8])
def test_the_gradient_moves_no_spread_expert_between_devices(rank):
    arch = read_architecture(QWEN3_30B_A3B | {"num_hidden_layers": 2, "vocab_size": 256})
    config = build_config("mhgpo", {"lora.rank": rank, "learner.pack_tokens": [5120]})
    backend = Backend("gpu", 60 << 30, present=False, is_hopper=True)

    def moved(**sizes):
        mesh = make_mesh(devices=absent_devices("h100", 8), **sizes)
        traced = dict(traced_programs(Placement(config, arch, mesh, backend, ())))["gradient"]
        program, steps = steps_of(traced)
        arrays = [array for one in steps if one.collective for array in program.exchanged(one)]
        return [array for array in arrays if arch.experts.width in array.shape]

    assert moved(fsdp=8)
    assert not moved(expert=8)


def test_a_prefill_holds_the_temporaries_of_one_recurrent_layer_at_a_time():
    def temporary(layers):
        traced = programs_of(QWEN3_5_9B | {"num_hidden_layers": layers, "vocab_size": 256})
        return compile_offline(traced["prefill"]).memory_analysis().temp_size_in_bytes

    assert temporary(8) < 1.2 * temporary(4)
