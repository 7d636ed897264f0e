"""Measures what a host packs and receives in a step, with 1, 2 and 4 processes.

Each process has the same number of tasks. The credit rule `backward` declares that it reads only
numbers, and `whole` is the same rule with no such declaration.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median
from typing import Any

from jaxagents import Batch
from jaxagents.credit.backward import backward
from jaxagents.support.files import read_lines

TASKS, STEPS = 32, 8
LAUNCH = Path(__file__).parents[1] / "launch/local.py"


def whole(batch: Batch) -> Any:
    """Assigns credit as `backward` does, but makes the hosts exchange whole trees for it."""
    return backward(batch)


def measure(processes: int, rule: str) -> dict[str, Any]:
    """Trains the demo on this many processes, and returns a step's packing time and traffic."""
    settings = {"steps": STEPS, "rollout.tasks": TASKS * processes, "credit.rule": rule}
    settings |= {"warm_start.steps": 0, "data.eval": "", "loss.drop_flat": False}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, LAUNCH, f"--processes={processes}", "mhgpo:demo"]
        command += ["--workdir", folder, *(f"--config.{k}={v}" for k, v in settings.items())]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        steps = read_lines(Path(folder, "metrics.jsonl"))[2:]
    others_calls = fmean(step["calls"] for step in steps) * (1 - 1 / processes)
    received = fmean(step.get("received_bytes", 0) for step in steps)
    return {
        "packing_ms": round(1e3 * median(step["time/packing"] for step in steps), 1),
        "received_bytes": round(received),
        "bytes_for_each_call_of_other_hosts": others_calls and round(received / others_calls, 1),
    }


if __name__ == "__main__":
    for count, name in [(1, "backward"), (2, "backward"), (4, "backward"), (4, "whole")]:
        rule = name if name == "backward" else f"{__file__}:{name}"
        print(json.dumps({"processes": count, "rule": name, **measure(count, rule)}), flush=True)
