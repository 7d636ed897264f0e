import json

import pytest

from jaxagents.cli import main
from jaxagents.cli.bench import workloads
from jaxagents.cli.bench.measure import forward_flops
from jaxagents.models.families import read_architecture
from jaxagents.support.hub import read_json
from jaxagents.text.vocabulary import Vocabulary


def bench(capsys, workload, **overrides):
    overrides |= {"model.name": "tiny", "mesh.fsdp": 1, "sampler.decode_rows": [16]}
    assert main(["bench", workload, *(f"--config.{k}={v}" for k, v in overrides.items())]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.long
def test_a_workload_skips_nothing_and_compiles_only_at_first(capsys):
    result = bench(capsys, "reason", steps=2, **{"learner.pack_tokens": [2304]})
    assert result["phases_s"].keys() == {
        *("prefill", "decode", "reference", "gradient", "optimizer", "publish")
    }
    assert result["sampled_tokens_per_s"] * result["rollout_s"] == pytest.approx(2 * 8 * 128)
    assert result["compilations"][0] > 0 == result["compilations"][1]
    assert result["step_s"] == result["all_steps_s"][1]
    assert result["peak_gb"] > 0.1


@pytest.mark.long
def test_the_plain_path_pads_what_the_tuned_path_packs(capsys):
    world = {"data.train": "world:train", "team_options.prompts": "terse", "rollout.tasks": 8}
    paths = bench(capsys, "team", **world, **{"learner.pack_tokens": [256]})["paths"]
    assert list(paths) == ["plain", "shared_prefixes", "continuous_batching", "tree_packing"]
    plain, *same_calls, tuned = (path["padding_share"] for path in paths.values())
    assert same_calls == [plain, plain]
    assert tuned < plain / 2


def test_prompts_have_the_stated_length_and_flops_follow_the_parameters(smollm):
    for workload in workloads.SINGLE_ROLE.values():
        lengths = {len(Vocabulary(smollm).encode(prompt)) for prompt in workload.prompts(2)}
        assert lengths == {workload.prompt_tokens}
    arch = read_architecture(read_json(smollm / "config.json"))
    assert forward_flops(arch, 1, 1, 0) == pytest.approx(2 * 134_515_008, rel=1e-3)
    assert forward_flops(arch, 0, 0, 1) == 30 * 2 * 2 * 576
