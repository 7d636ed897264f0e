"""Two real processes with two devices each."""

import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from jax.flatten_util import ravel_pytree

import jaxagents
from jaxagents.training import hosts
from tests.quick import lines, weights
from tests.training.test_methods import UNTRAINED

LAUNCH = Path(__file__).parents[2] / "launch"
# Three trees on two hosts. They fork at different roles, or send any number of Searchers.
UNEVEN = UNTRAINED | {"rollout.tasks": 3, "mesh.fsdp": 2, "mesh.tensor": 2}
UNEVEN["loss.entropy"] = (
    0.01  # A gradient above rounding, even if all of a step's rewards are equal.
)
RECIPES = {
    "mhgpo:demo": UNEVEN | {"branching.rule": "rr", "branching.probabilities": [0.4, 0.3, 0.3]},
    "opd:demo": UNEVEN | {"teacher.steps": 1},
}
# The runs must sample the same trees. With seed 0, rounding moves one draw to the next token.
RECIPES["mhgpo:demo"]["seed"] = 1
ONE_DEVICE = {"mesh.fsdp": 1, "mesh.tensor": 1}


@contextmanager
def launch(recipe, workdir, steps):
    settings = RECIPES[recipe] | {"steps": steps}
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    command = [sys.executable, LAUNCH / "local.py", "--devices", "2", recipe, "--workdir", workdir]
    with (
        (workdir.parent / "log").open("w") as log,
        subprocess.Popen([*command, *flags], stderr=log) as launcher,
    ):
        try:
            yield launcher
        finally:
            if launcher.poll() is None:  # Hosts that hang must fail the test, not hold it.
                for host in psutil.Process(launcher.pid).children():
                    host.kill()


def assert_same_updates(one, other):
    logs = [lines(run / "metrics.jsonl") for run in (one, other)]
    assert all(line["grad_norm"] > 1e-4 for line in logs[0])
    for mine, theirs in zip(*logs, strict=True):
        for name in ("calls", "reward", "loss", "grad_norm", "roles/answerer/kl"):
            assert mine[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-6), name
    start, mine, theirs = (
        ravel_pytree(weights(run, step))[0] for run, step in ((one, 0), (one, None), (other, None))
    )
    assert np.linalg.norm(mine - theirs) < 0.02 * np.linalg.norm(theirs - start)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "killed"), [("mhgpo:demo", 0), ("opd:demo", 1)])
def test_two_hosts_train_as_one_and_a_killed_host_stops_the_other(recipe, killed, tmp_path):
    run, log = tmp_path / "run", tmp_path / "log"
    with launch(recipe, run, 999) as launcher:
        while not (run / "checkpoints/2").exists():
            assert launcher.poll() is None, log.read_text()
            time.sleep(0.05)
        both = psutil.Process(launcher.pid).children()
        next(h for h in both if h.environ()["JAXAGENTS_PROCESS_ID"] == str(killed)).kill()
        assert launcher.wait(timeout=120) == 1
    assert re.search("All hosts stop|detected fatal errors", log.read_text()), log.read_text()

    steps = jaxagents.load(run).step + 1
    if killed == 0:
        with launch(recipe, run, steps) as launcher:
            assert launcher.wait(timeout=300) == 0, log.read_text()
        steps += 1
    for folder in (run, tmp_path / "alone"):
        jaxagents.train(recipe, folder, RECIPES[recipe] | ONE_DEVICE | {"steps": steps})
    assert_same_updates(run, tmp_path / "alone")


def test_two_hosts_take_the_step_that_one_takes(tmp_path):
    with launch("mhgpo:demo", tmp_path / "two", 1) as launcher:
        assert launcher.wait(timeout=300) == 0, (tmp_path / "log").read_text()
    jaxagents.train(
        "mhgpo:demo", tmp_path / "one", RECIPES["mhgpo:demo"] | ONE_DEVICE | {"steps": 1}
    )
    assert_same_updates(tmp_path / "two", tmp_path / "one")


def test_hosts_that_read_different_data_are_refused(monkeypatch):
    monkeypatch.setattr(hosts, "share", lambda mine: [mine, mine | {"data": "b"}])
    hosts.agree(data="b", checkpoints=[0])
    with pytest.raises(jaxagents.UserError, match=r"see different data\."):
        hosts.agree(data="a", checkpoints=[0])


@pytest.mark.parametrize("script", ["slurm.sh", "tpu.sh"])
def test_a_dry_run_passes_each_argument_on_whole(script):
    given = ["mhgpo", "--workdir", "a b", "--config.role.system=it's $HOME; `x`"]
    command = [LAUNCH / script, "--dry-run", *given]
    shown = subprocess.check_output(command, env=os.environ | {"TPU": "t", "ZONE": "z"}, text=True)
    words = shlex.split(shown.partition("jaxagents train ")[2].partition("--distributed")[0])
    assert words == given
