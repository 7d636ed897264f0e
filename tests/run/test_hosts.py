"""Two real processes with two devices each."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import jaxagents
from tests.run.quick import lines
from tests.run.test_methods import UNTRAINED

LAUNCH = Path(__file__).parents[2] / "launch"
# Three tasks on two hosts, and a Leader who sends any number of Searchers.
SETTINGS = UNTRAINED | {"teacher.steps": 1, "rollout.tasks": 3, "mesh.fsdp": 2, "mesh.tensor": 2}


def launch(workdir, **changes):
    flags = [f"--config.{key}={value}" for key, value in (SETTINGS | changes).items()]
    command = [
        sys.executable,
        LAUNCH / "local.py",
        "--devices",
        "2",
        "opd:demo",
        "--workdir",
        workdir,
    ]
    with (workdir.parent / "log").open("w") as log:
        return subprocess.Popen([*command, *flags], stderr=log)


def assert_same_updates(one, other):
    for mine, theirs in zip(
        lines(one / "metrics.jsonl"), lines(other / "metrics.jsonl"), strict=True
    ):
        for name in ("calls", "reward", "loss", "grad_norm", "roles/searcher/kl"):
            assert mine[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-6), name


def test_two_hosts_train_as_one_and_a_killed_host_stops_the_other(tmp_path):
    run, one_process = tmp_path / "run", SETTINGS | {"mesh.fsdp": 1, "mesh.tensor": 1}
    with launch(run, steps=999) as launcher:
        while not (run / "checkpoints/2").exists():
            assert launcher.poll() is None, (tmp_path / "log").read_text()
            time.sleep(0.05)
        psutil.Process(launcher.pid).children()[1].kill()
        assert launcher.wait(timeout=120) == 1
    said = (tmp_path / "log").read_text()
    assert "All hosts stop" in said or "stopped sending heartbeats" in said, said

    steps = jaxagents.load(run).step + 1
    jaxagents.train("opd:demo", run, one_process | {"steps": steps})
    jaxagents.train("opd:demo", tmp_path / "alone", one_process | {"steps": steps})
    assert_same_updates(run, tmp_path / "alone")


@pytest.mark.parametrize("script", ["slurm.sh", "tpu.sh"])
def test_a_dry_run_passes_each_argument_on_whole(script):
    given = ["mhgpo", "--workdir", "a b", "--config.role.system=it's $HOME; `x`"]
    command = [LAUNCH / script, "--dry-run", *given]
    shown = subprocess.check_output(command, env=os.environ | {"TPU": "t", "ZONE": "z"}, text=True)
    words = shlex.split(shown.partition("jaxagents train ")[2].partition("--distributed")[0])
    assert words == given
