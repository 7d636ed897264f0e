"""Real processes, by default two with two devices each."""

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
from jaxagents.distributed import hosts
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
def launch(recipe, workdir, steps, processes=2, devices=2, **more):
    settings = RECIPES[recipe] | {"steps": steps} | more
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    command = [
        sys.executable,
        LAUNCH / "local.py",
        f"--processes={processes}",
        f"--devices={devices}",
    ]
    command += [recipe, "--workdir", workdir]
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


@pytest.mark.long
def test_two_hosts_take_the_step_that_one_takes(tmp_path):
    with launch("mhgpo:demo", tmp_path / "two", 1) as launcher:
        assert launcher.wait(timeout=300) == 0, (tmp_path / "log").read_text()
    jaxagents.train(
        "mhgpo:demo", tmp_path / "one", RECIPES["mhgpo:demo"] | ONE_DEVICE | {"steps": 1}
    )
    assert_same_updates(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "method"),
    [
        (4, {"rollout.tasks": 5, "learner.minibatches": 2, "warm_start.steps": 1}),
        (2, {"credit.rule": "central"}),
        (2, {"credit.rule": "tests.training.traced:by_text"}),
    ],
)
def test_hosts_that_each_pack_their_share_train_as_one(processes, method, tmp_path):
    with launch(
        "mhgpo:demo",
        tmp_path / "many",
        2,
        processes,
        1,
        **method,
        **{"mesh.fsdp": processes, "mesh.tensor": 1},
    ) as launcher:
        assert launcher.wait(timeout=400) == 0, (tmp_path / "log").read_text()
    jaxagents.train("mhgpo:demo", tmp_path / "one", RECIPES["mhgpo:demo"] | ONE_DEVICE | method)
    assert_same_updates(tmp_path / "many", tmp_path / "one")
    many, one = (lines(tmp_path / run / "metrics.jsonl")[-1] for run in ("many", "one"))
    for name in ("critic/explained", "roles/answerer/entropy", "roles/reranker/trained_tokens"):
        assert many.get(name, 0) == pytest.approx(one.get(name, 0), rel=1e-2, abs=1e-3), name


@pytest.mark.slow
def test_a_host_that_only_samples_decodes_during_the_gradient_and_its_death_is_survived(
    tmp_path, monkeypatch
):
    run, log = tmp_path / "run", tmp_path / "log"
    lagging = {"rollout.lag": 1, "credit.rule": "tests.training.traced:traced_backward"}
    apart = lagging | {"mesh.sampler_devices": 4}
    monkeypatch.setenv("TRACE", str(tmp_path / "trace"))
    with launch("mhgpo:demo", run, 999, 2, 4, **apart) as launcher:
        while not (run / "checkpoints/2").exists():
            assert launcher.poll() is None, log.read_text()
            time.sleep(0.05)
        both = psutil.Process(launcher.pid).children()
        next(h for h in both if h.environ()["JAXAGENTS_PROCESS_ID"] == "1").kill()
        assert launcher.wait(timeout=180) == 1
    assert re.search("All hosts stop|detected fatal errors", log.read_text()), log.read_text()
    # The first steps compile, and a decoding step is brief, so an overlap takes several to show.
    steps = jaxagents.load(run).step + 10
    with launch("mhgpo:demo", run, steps, 2, 4, **apart) as launcher:
        assert launcher.wait(timeout=300) == 0, log.read_text()

    trace = lines(tmp_path / "trace")
    assert {(span["name"], span["host"]) for span in trace} == {("gradient", 0), ("_decode", 1)}
    gradients, decodes = ([s for s in trace if s["host"] == host] for host in (0, 1))
    assert any(g["start"] < d["end"] < g["end"] for g in gradients for d in decodes)
    monkeypatch.delenv("TRACE")
    shared = RECIPES["mhgpo:demo"] | ONE_DEVICE | lagging | {"steps": steps}
    jaxagents.train("mhgpo:demo", tmp_path / "shared", shared)
    assert_same_updates(run, tmp_path / "shared")


def test_hosts_that_read_different_data_are_refused(monkeypatch):
    monkeypatch.setattr(hosts, "all_gather", lambda mine: [mine, mine | {"data": "b"}])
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
