"""Installs TRL and Tunix in environments of their own, and times them beside jaxagents on the CPU.

Prints a JSON line for each run, then one for each workload with the ratio to the faster peer.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from jaxagents.cli.bench import workloads
from jaxagents.support.caches import cache_folder
from jaxagents.support.hub import model_folder

STEPS = 3


class Peer(NamedTuple):
    """Says how to install another library, and which micro-batch is its best for each workload."""

    requirements: tuple[str, ...]
    micro_batches: tuple[int, ...]
    """`--sweep` tries all of these. TRL counts replies, and Tunix questions."""
    best: dict[str, int]


PEERS = {
    "trl": Peer(("torch==2.13.0", "trl==1.20.0"), (1, 2, 4, 8), {"rag": 2, "reason": 8}),
    "tunix": Peer(("google-tunix==0.1.8",), (1, 2), {"rag": 1, "reason": 1}),
}


def install(name: str, python: str) -> Path:
    """Installs a peer in a cached environment, and returns that environment's Python."""
    folder = cache_folder("peers") / name
    if not (folder / "bin/python").exists():
        subprocess.run([python, "-m", "venv", folder], check=True)
    pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", *PEERS[name].requirements]
    subprocess.run(pip, check=True, stdout=sys.stderr)
    return folder / "bin/python"


def measure(command: list[Any], **labels: Any) -> dict[str, Any]:
    """Runs a system in a process of its own, and prints and returns its times and peak memory."""
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=on_cpu) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    result = {**labels, "failed": os.waitstatus_to_exitcode(status)}
    if status == 0:
        result = {**labels, **json.loads(output.splitlines()[-1])}
        if len(result["all_steps_s"]) != STEPS:
            sys.exit(f"{labels} took {len(result['all_steps_s'])} steps, not {STEPS}.")
        # Ours reports its mean after the first step. A peer is given its best step.
        result.setdefault("step_s", min(result["all_steps_s"][1:]))
        if rollouts := result.get("all_rollouts_s"):
            rests = [s - r for s, r in zip(result["all_steps_s"], rollouts, strict=True)]
            result["update_s"] = min(rests[1:])
        result["peak_gb"] = usage.ru_maxrss / 2**20
    print(json.dumps(result), flush=True)
    return result


def time_peer(name: str, python: Path, workload: str, micro_batch: int) -> dict[str, Any]:
    """Measures a peer on one workload, which it is given as a JSON file."""
    shape = workloads.SINGLE_ROLE[workload]
    job = {
        **dataclasses.asdict(shape),
        "model": str(model_folder(workloads.MODEL)),
        "prompts": shape.prompts(STEPS * shape.questions),
        "kl": workloads.KL,
        "learning_rate": workloads.LEARNING_RATE,
        "steps": STEPS,
        "micro_batch": micro_batch,
    }
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(job, file)
        file.flush()
        command = [python, Path(__file__).parent / f"peers/run_{name}.py", file.name]
        return measure(command, system=name, workload=workload, micro_batch=micro_batch)


def main() -> None:
    """Times every system on each workload, and prints the ratios."""
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(workloads.SINGLE_ROLE)
    parser.add_argument("--workloads", nargs="*", choices=names, default=names)
    parser.add_argument("--sweep", action="store_true", help="try every micro-batch of each peer")
    parser.add_argument("--tunix-python", default="python3.12", help="Tunix needs Python 3.12")
    args = parser.parse_args()
    pythons = {"trl": install("trl", sys.executable), "tunix": install("tunix", args.tunix_python)}
    for workload in args.workloads:
        bench = [sys.executable, "-P", "-m", "jaxagents", "bench", workload]
        ours = measure([*bench, f"--config.steps={STEPS}"], system="jaxagents")
        runs = [
            time_peer(name, pythons[name], workload, size)
            for name, peer in PEERS.items()
            for size in (peer.micro_batches if args.sweep else [peer.best[workload]])
        ]
        finished = [run for run in runs if "failed" not in run]
        if "failed" in ours or {run["system"] for run in finished} != set(PEERS):
            sys.exit(f"A system did not finish {workload}, so there is no comparison.")
        ratios = {
            "speedup": min(run["step_s"] for run in finished) / ours["step_s"],
            "update_speedup": min(run["update_s"] for run in finished) / ours["update_s"],
            "memory_ratio": ours["peak_gb"] / min(run["peak_gb"] for run in finished),
        }
        print(json.dumps({"workload": workload, **ratios}), flush=True)


if __name__ == "__main__":
    main()
