import json
import math
import os
import re
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from jaxagents.cli import main, train
from jaxagents.config.overrides import parse_flags
from jaxagents.config.recipes import build_config
from jaxagents.distributed import hosts
from jaxagents.runs.storage import _LEASE_SECONDS

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "launch/kubernetes"


class JobSet:
    def __init__(self, kind):
        whole = yaml.safe_load((FOLDER / f"{kind}.yaml").read_text())
        self.name, self.spec = whole["metadata"]["name"], whole["spec"]
        (self.replicated,) = self.spec["replicatedJobs"]
        self.job = self.replicated["template"]["spec"]
        self.pod = self.job["template"]["spec"]
        (self.container,) = self.pod["containers"]

    def address(self, replicatedJob, jobIndex, podIndex):
        return f"{self.name}-{replicatedJob}-{jobIndex}-{podIndex}.{self.name}"

    def addresses(self):
        return [self.address(self.replicated["name"], 0, n) for n in range(self.job["completions"])]

    def environment(self, index, restarts=0):
        """A pod's variables, as the controllers and the kubelet would fill them in."""
        annotations = {
            "jobset.sigs.k8s.io/coordinator": self.address(**self.spec["coordinator"]),
            "jobset.sigs.k8s.io/restart-attempt": str(restarts),
            "batch.kubernetes.io/job-completion-index": str(index),
        }
        fields = {f"metadata.annotations['{key}']": value for key, value in annotations.items()}
        found = {}
        for one in self.container["env"]:
            if "value" in one:
                found[one["name"]] = re.sub(r"\$\((\w+)\)", lambda m: found[m[1]], one["value"])
            else:
                found[one["name"]] = fields[one["valueFrom"]["fieldRef"]["fieldPath"]]
        return found


@pytest.fixture(params=["gpu", "tpu"])
def jobset(request):
    return JobSet(request.param)


@pytest.mark.parametrize("version", ["1.31", "1.37"])
def test_the_job_and_its_pods_fit_the_published_schema(jobset, version):
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "a"}, "spec": jobset.job}
    assert kubernetes_validate.validate(job, version, strict=True) == version
    jobset.container["volumeMount"] = []
    with pytest.raises(kubernetes_validate.ValidationError, match="volumeMount"):
        kubernetes_validate.validate(job, version, strict=True)


def test_each_pod_joins_the_first_under_its_own_index(jobset, monkeypatch):
    joined, count = [], jobset.job["completions"]
    monkeypatch.setattr(hosts.jax.config, "update", lambda *_: None)
    monkeypatch.setattr(hosts.jax.distributed, "initialize", lambda **given: joined.append(given))
    for index in range(count):
        monkeypatch.setattr(os, "environ", jobset.environment(index))
        hosts.connect()
        assert os.environ["JAX_COORDINATOR_ADDRESS"] == f"{jobset.addresses()[0]}:8482"
    assert [(one["process_id"], one["num_processes"]) for one in joined] == [
        (index, count) for index in range(count)
    ]
    assert (jobset.job["completionMode"], jobset.job["parallelism"]) == ("Indexed", count)
    assert jobset.replicated["replicas"] == 1
    assert len(jobset.addresses()[0]) <= 63  # JobSet also puts it in a label.


def test_the_pods_fill_the_tpu_slice():
    tpu = JobSet("tpu")
    sides = tpu.pod["nodeSelector"]["cloud.google.com/gke-tpu-topology"].split("x")
    chips = tpu.container["resources"]["limits"]["google.com/tpu"]
    assert math.prod(map(int, sides)) == chips * tpu.job["completions"]


def test_the_command_parses_and_keeps_what_a_resume_needs_outside_the_pod(jobset, monkeypatch):
    parsed = []
    monkeypatch.setattr(train, "_train", parsed.append)
    script, program, *words = jobset.container["args"]
    assert (script, program, main(words)) == ("when-ready.sh", "jaxagents", 0)
    (args,) = parsed
    (devices,) = jobset.container["resources"]["limits"].values()
    assert args.distributed
    assert devices % build_config(args.recipe, parse_flags(args.overrides)).mesh.tensor == 0

    volumes = {one["name"]: one for one in jobset.pod["volumes"]}
    lasting = [
        f"{mount['mountPath']}/"
        for mount in jobset.container["volumeMounts"]
        if "persistentVolumeClaim" in volumes[mount["name"]]
    ]
    assert args.workdir.startswith(("gs://", *lasting))
    for name in ("JAXAGENTS_CACHE", "HF_HOME", "XDG_STATE_HOME"):
        assert jobset.environment(0)[name].startswith(tuple(lasting))


def test_a_preemption_restarts_every_host_and_is_not_counted(jobset):
    assert (jobset.pod["restartPolicy"], jobset.job["backoffLimit"]) == ("Never", 0)
    evicted, stopped = jobset.job["podFailurePolicy"]["rules"]
    assert evicted["action"] == stopped["action"] == "FailJob"
    assert evicted["onPodConditions"][0]["type"] == "DisruptionTarget"
    codes = stopped["onExitCodes"]
    assert (codes["containerName"], codes["values"]) == (jobset.container["name"], [143])
    (rule,) = jobset.spec["failurePolicy"]["rules"]
    assert rule["onJobFailureReasons"] == ["PodFailurePolicy"]
    assert rule["action"] == "RestartJobSetAndIgnoreMaxRestarts"
    # Process 1 cannot end by its own SIGTERM, so the trainer must be the child of an init.
    (entry,) = re.findall(r"^ENTRYPOINT (.*)", (FOLDER / "Dockerfile").read_text(), re.M)
    assert json.loads(entry) == ["tini", "--"] and "command" not in jobset.container


@pytest.mark.parametrize("restarts", [0, 3])
def test_a_pod_waits_for_the_others_and_after_a_restart_for_the_lease(jobset, restarts, tmp_path):
    stand_ins = {
        # A name resolves when it is asked for again.
        "getent": '[ -e "$2" ] || { : >"$2"; exit 2; }',
        "sleep": 'echo "$1"',
        "train": 'echo "$1"; exit 143',
    }
    for name, code in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{code}\n")
        (tmp_path / name).chmod(0o755)
    ran = subprocess.run(
        [FOLDER / "when-ready.sh", "train", "two words"],
        env=jobset.environment(1, restarts) | {"PATH": str(tmp_path)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=20,
    )
    *sleeps, argument = ran.stdout.splitlines()
    assert (ran.returncode, argument) == (143, "two words")
    assert sorted(file.name for file in tmp_path.glob("*.*")) == jobset.addresses()
    waits = [int(seconds) > _LEASE_SECONDS for seconds in sleeps]
    assert waits == [False] * jobset.job["completions"] + [True] * bool(restarts)


def test_the_image_copies_what_the_build_is_sent():
    copies = re.findall(r"^COPY (.*) \S+$", (FOLDER / "Dockerfile").read_text(), re.M)
    copied = sorted(" ".join(copies).split())
    assert copied == sorted(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    assert all((ROOT / path).exists() for path in copied)
