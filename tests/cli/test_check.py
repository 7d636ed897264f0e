import json
import os
import socket
import subprocess
from contextlib import ExitStack

import pytest

from jaxagents.backends.backend import Backend
from jaxagents.backends.cpu.backend import Rehearsal
from jaxagents.backends.devices import DEVICES
from jaxagents.cli import check, main
from jaxagents.cli.bench.shapes import QWEN3_0_6B
from jaxagents.cli.check import kernels, steps
from jaxagents.cli.check.resume import compared
from jaxagents.cli.check.steps import fault_in
from jaxagents.models.sharding import one_device_mesh
from tests.offline import hide_other_packages
from tests.quick import command

CHECKS = ["devices", "folder", "sampler_kernel", "update_kernel", "portable_sampler", "gradient"]
CHECKS += ["steps", "resume"]
GOOD = {
    "updates": [1, 1, 1],
    "grad_norm": [0.3, 0.2, 0.4],
    "log_prob_gap/mean": [0.01] * 3,
    "fused_attention": {"sampler": True, "update": True},
}


@pytest.mark.long
def test_check_passes_with_only_the_wheels_packages_and_no_hub(tmp_path):
    hide_other_packages(tmp_path)
    (workdir := tmp_path / "work").mkdir()
    alone = {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1", "JAX_NUM_CPU_DEVICES": "1"}
    done = subprocess.run(
        command("check", "--workdir", workdir),
        env=os.environ | alone,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    results = {line["check"]: line for line in map(json.loads, done.stdout.splitlines())}
    assert [name for name, line in results.items() if line["passed"]] == CHECKS
    assert results["steps"]["updates"] == [1, 1, 1]
    assert results["resume"]["repeats_exactly"]
    assert "```\njaxagents check: 8 of 8 passed" in done.stderr
    assert not any(workdir.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("shared", [True, False])
def test_two_hosts_check_their_collectives_and_their_folder(tmp_path, shared):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    job = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    job |= {"JAXAGENTS_PROCESSES": "2", "JAX_NUM_CPU_DEVICES": "1"}
    with ExitStack() as stack:
        hosts = []
        for index in "01":
            words = command(
                "check", "--distributed", "--workdir", tmp_path / ("0" if shared else index)
            )
            own = os.environ | job | {"JAXAGENTS_PROCESS_ID": index}
            hosts.append(stack.enter_context(subprocess.Popen(words, env=own, stdout=-1)))
            stack.callback(hosts[-1].kill)
        outputs = [host.communicate(timeout=900)[0] for host in hosts]
    for host, output in zip(hosts, outputs, strict=True):
        passed = {line["check"]: line["passed"] for line in map(json.loads, output.splitlines())}
        expected = dict.fromkeys([*CHECKS, "collectives"], True)
        assert passed == expected | {"folder": shared, "resume": shared}
        assert host.returncode == (not shared)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"updates": [], "grad_norm": [], "log_prob_gap/mean": []}, "Not every step"),
        ({"updates": [1, 0, 1]}, "Not every step"),
        ({"grad_norm": [0.3, 0.0, 0.4]}, "Not every step"),
        ({"log_prob_gap/mean": [0.01, 0.5, 0.01]}, "differ"),
        ({"log_prob_gap/mean": [0.01, float("nan"), 0.01]}, "differ"),
        ({"fused_attention": {"sampler": False, "update": True}}, "fell back"),
    ],
)
def test_steps_fail_on_no_update_a_wrong_result_or_a_fall_back(changes, cause):
    assert fault_in(GOOD, True, 0.1) == ""
    assert cause in fault_in(GOOD | changes, True, 0.1)
    assert bool(fault_in(GOOD | changes, False, 0.1)) == (cause != "fell back")


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_right_gradient_passes_in_an_accelerators_type_at_the_real_width(dtype, monkeypatch):
    monkeypatch.setattr(Rehearsal, "usual_dtype", lambda self, arch: dtype)
    monkeypatch.setattr(
        "jaxagents.assembly.models.make_meshes", lambda **_: [one_device_mesh()] * 2
    )
    result = kernels._gradient(QWEN3_0_6B | {"num_hidden_layers": 1, "vocab_size": 1024}, 128)
    assert (result["passed"], result["dtype"]) == (True, dtype)
    assert 0 < result["off_by"] < 0.03


@pytest.mark.long
@pytest.mark.parametrize(
    ("device", "workload"),
    [
        ("h100", "search-8b"),
        ("l4", "search-1.7b"),
        ("t4", "search-0.6b with LoRA"),
        ("tpu-v5e", "search-1.7b"),
    ],
)
def test_each_device_gets_the_largest_workload_that_fits(device, workload, monkeypatch):
    device, results = DEVICES[device], []
    memory = int(device.gigabytes * 2**30 * (0.75 if device.platform == "gpu" else 1))
    backend = Backend(device.platform, memory, device.has_bfloat16, present=False)
    for module in ("jaxagents.assembly.models", "jaxagents.cli.check.steps"):
        monkeypatch.setattr(f"{module}.local_backend", lambda name: backend)
    monkeypatch.setattr(
        "jaxagents.assembly.models.make_meshes", lambda **_: [one_device_mesh()] * 2
    )
    monkeypatch.setattr(steps, "matmul_rates", lambda dtype: [0.6 * device.flops])

    def planned(workload, setup, models):
        return GOOD | {"fused_attention": models.fused_attention(), "tasks": workload.tasks}

    monkeypatch.setattr(steps, "time_steps", planned)
    steps.check_steps(results.append)
    (result,) = results
    assert (result["passed"], result["workload"]) == (True, workload)
    assert (result["tasks"] == 24) == device.is_hopper


def test_a_resume_fails_on_no_steps_a_fresh_start_or_other_figures():
    before = {step: [0.1 * step, 1.0] for step in range(1, 7)}
    resumed = {step: before[step] for step in (4, 5, 6)}
    assert compared(before, resumed)["repeats_exactly"]
    for after in ({}, before, resumed | {5: [0.5, 1.1]}):
        assert not compared(before, after)["passed"]


def test_a_stage_that_fails_is_named_and_fails_the_command(monkeypatch, capsys):
    def results(workdir, distributed):
        yield {"check": "devices", "passed": True}
        yield from check._stage("summary", "one_line", False)  # It is no stage, and raises.

    monkeypatch.setattr(check, "_results", results)
    assert main(["check"]) == 1
    out, err = capsys.readouterr()
    assert [json.loads(line)["passed"] for line in out.splitlines()] == [True, False]
    assert "FAILED summary: error=TypeError" in err
    assert main(["check", "--distributed"]) == 1
    assert "needs a --workdir" in capsys.readouterr().err
