"""Benchmarks. The GPU's runs at a size that suits a CPU, with only the packages that it brings."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ABSENT = ("tensorflow_datasets", "math_verify", "starlette", "uvicorn", "faiss")


def results(folder, *words):
    (folder / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    )
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks/accelerator.py", *words],
        env=os.environ | {"PYTHONPATH": path, "JAX_NUM_CPU_DEVICES": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


@pytest.mark.long
def test_whole_steps_run_with_few_programs(tmp_path):
    _, *steps = results(tmp_path, "tiny")
    assert 0 < sum(step["compilations"] for step in steps) <= 24
    assert {"prefill", "decode", "gradient"} <= steps[1]["phases_s"].keys()
    assert 0 < steps[1]["distinct_trained_tokens"] <= steps[1]["tokens/trained"]
    assert max(step["log_prob_gap/max"] for step in steps) < 1e-3


@pytest.mark.slow
def test_whole_steps_take_a_lag(tmp_path):
    _, *steps = results(tmp_path, "tiny", "--config.rollout.lag=1")
    assert [step["lag"] for step in steps] == [0, 1, 1, 1]


@pytest.mark.slow
def test_each_pass_runs_beside_transformers(tmp_path):
    ours, theirs = results(tmp_path, "passes-tiny")
    assert 0 < ours["bfloat16"]["log_prob_gap"] < 0.1
    assert {"prefill_s", "decode_s", "update_s"} <= ours.keys() & theirs.keys()


@pytest.mark.slow
def test_the_demo_is_killed_and_resumed(tmp_path):
    short = ("--config.steps=40", "--config.warm_start.steps=50", "--config.data.eval_limit=8")
    assert results(tmp_path, "resume", *short)[-1]["repeats_exactly"]


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "scale"), [("critic", 1), ("central", 100), ("factorised", 1)])
def test_critics_explain_the_known_values(rule, scale):
    explained = runpy.run_path(str(ROOT / "benchmarks/known_values.py"))["explained"]
    assert explained(rule, scale, 5 * scale, {"mesh.fsdp": 1}) > 0.8
