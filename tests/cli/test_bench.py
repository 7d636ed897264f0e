import json
import os
import shutil
import subprocess

import jax
import pytest

from jaxagents.cli import main
from jaxagents.cli.bench import WORKLOADS, workloads
from jaxagents.cli.bench.figures import forward_flops
from jaxagents.cli.bench.shapes import SHAPED
from jaxagents.models.checkpoints.saving import save_weights
from jaxagents.models.decoder import init_params, param_shapes
from jaxagents.models.families import read_architecture
from jaxagents.support.hub import read_json
from jaxagents.text.vocabulary import Vocabulary
from tests.quick import command


@pytest.fixture(scope="module")
def narrow_smollm(smollm, tmp_path_factory):
    """SmolLM2's own tokenizer and template, with one narrow layer of random weights."""
    folder = tmp_path_factory.mktemp("narrow")
    for file in smollm.glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    config = read_json(folder / "config.json") | {"num_hidden_layers": 1, "hidden_size": 48}
    config |= {"intermediate_size": 64, "num_attention_heads": 3, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config | {"head_dim": 16}))
    arch = read_architecture(read_json(folder / "config.json"))
    save_weights(init_params(arch, jax.random.key(0)), arch, folder)
    return folder


def bench(workload, *flags):
    """Runs a workload as it is shipped, on one device and with one task unless `flags` say more."""
    done = subprocess.run(
        command("bench", workload, "--config.rollout.tasks=1", *flags),
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def of_kind(kind):
    return [name for name, workload in SHAPED.items() if workload.kind == kind]


def test_every_workload_has_a_test_below():
    tested = [*workloads.SINGLE_ROLE, "team", *of_kind("search"), "decode-8b", *of_kind("update")]
    assert tested == list(WORKLOADS)


@pytest.mark.long
@pytest.mark.parametrize("name", workloads.SINGLE_ROLE)
def test_a_workload_skips_nothing_and_compiles_only_at_first(name, narrow_smollm):
    result = bench(name, f"--config.model.name={narrow_smollm}")
    assert result["phases_s"].keys() == {
        *("prefill", "decode", "reference", "gradient", "optimizer", "publish")
    }
    decoded = 8 * workloads.SINGLE_ROLE[name].new_tokens
    assert result["sampled_tokens_per_s"] * result["rollout_s"] == pytest.approx(decoded)
    assert result["compilations"][0] > 0 == sum(result["compilations"][1:])
    assert result["step_s"] == pytest.approx(sum(result["all_steps_s"][2:]) / 2)
    assert result["peak_gb"] > 0.1


@pytest.mark.long
def test_the_plain_path_pads_what_the_tuned_path_packs(narrow_smollm, real_data):
    own = [f"model.name={narrow_smollm}", f"data.train={real_data}/hotpotqa/dev.json.gz"]
    paths = bench("team", *(f"--config.{one}" for one in [*own, "rollout.tasks=3"]))["paths"]
    assert list(paths) == ["plain", "shared_prefixes", "continuous_batching", "tree_packing"]
    plain, *same_calls, tuned = (path["padding_share"] for path in paths.values())
    assert same_calls == [plain, plain]
    assert tuned < plain / 2


@pytest.mark.long
@pytest.mark.parametrize("name", [*of_kind("search"), *of_kind("decode")])
def test_whole_steps_run_on_a_narrow_model(name):
    result = bench(name, "--width=32", "--layers=1")
    assert result["updates"] == [1, 1, 1]
    assert min(result["grad_norm"]) > 0
    assert max(result["log_prob_gap/mean"]) < 1e-4
    assert {"prefill", "decode", "reference", "gradient"} <= result["phases_s"].keys()
    assert min(result["decode_gb_per_s"], result["update_tflops"]) > 0
    if SHAPED[name].kind == "decode":
        assert 8 * 600 < result["tokens/decoded"] > 10 * result["tokens/prompt"]
    else:
        assert result["tokens/prefilled"] > 20 * 135  # The Reranker reads 20 passages.


@pytest.mark.long
@pytest.mark.parametrize("name", of_kind("update"))
def test_the_update_alone_trains_whole_sequences(name):
    result = bench(name, "--width=32", "--layers=1")
    assert (result["distinct_trained_tokens"], len(result["all_steps_s"])) == (16_383, 2)
    assert result["grad_norm"] > 0


@pytest.mark.slow
def test_whole_steps_take_a_lag():
    result = bench("search-0.6b", "--width=32", "--layers=1", "--config.rollout.lag=1")
    assert (result["lag"], result["updates"]) == (1, [1] * 4)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("search-0.6b --config.steps=2", "at least 3 steps"),
        ("update-0.6b --config.steps=0", "at least 2 steps"),
        ("rag --config.steps=0", "at least 2 steps"),
        ("rag --width=32", "takes no --width"),
        ("search-8b --width=40", "multiple of 32"),
        ("decode-8b --config.model.name=tiny", "takes no model.name"),
    ],
)
def test_a_benchmark_that_would_measure_something_else_is_refused(words, cause, capsys):
    assert main(["bench", *words.split()]) == 1
    assert cause in capsys.readouterr().err


def test_the_shapes_have_their_models_published_sizes():
    def billions(name):
        shapes = param_shapes(read_architecture(SHAPED[name].model))
        return round(sum(leaf.size for leaf in jax.tree.leaves(shapes)) / 1e9, 2)

    names = ("search-0.6b", "search-1.7b", "update-4b", "search-8b")
    assert list(map(billions, names)) == [0.6, 1.72, 4.02, 8.03]


def test_prompts_have_the_stated_length_and_flops_follow_the_parameters(smollm):
    for workload in workloads.SINGLE_ROLE.values():
        lengths = {len(Vocabulary(smollm).encode(prompt)) for prompt in workload.prompts(2)}
        assert lengths == {workload.prompt_tokens}
    arch = read_architecture(read_json(smollm / "config.json"))
    assert forward_flops(arch, 1, 1, 0) == pytest.approx(2 * 134_515_008, rel=1e-3)
    assert forward_flops(arch, 0, 0, 1) == 30 * 2 * 2 * 576
