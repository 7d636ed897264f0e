"""Kills a run again and again, and checks that it ends as an unbroken one does.

It also prints the unbroken run's memory over its steps.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import jaxagents as ja

# No kill comes in the last steps, as the run might end before it.
SPARED_STEPS = 50


def logged(folder: Path) -> list[dict]:
    """Returns a run's metrics without its times, which never repeat."""
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [{k: v for k, v in json.loads(line).items() if "time/" not in k} for line in lines]


def main() -> None:
    """Trains both runs, prints one JSON line, and exits non-zero if they differ."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="mhgpo:demo")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--lag", type=int, default=0)
    args = parser.parse_args()
    if args.steps < SPARED_STEPS + args.kills:
        parser.error(f"{args.kills} kills need at least {SPARED_STEPS + args.kills} steps")
    rng = random.Random(0)
    settings = {"steps": args.steps, "rollout.tasks": 4, "checkpoint.every": 5, "eval.every": 0}
    settings["rollout.lag"] = args.lag

    with tempfile.TemporaryDirectory() as scratch:
        whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
        memory = []
        ja.train(
            args.recipe,
            whole,
            settings,
            on_step=lambda _: memory.append(psutil.Process().memory_info().rss),
        )
        command = [sys.executable, "-P", "-m", "jaxagents", "train", args.recipe]
        command += ["--workdir", broken]
        command += [f"--config.{key}={value}" for key, value in settings.items()]
        log = broken / "metrics.jsonl"
        during_saves = 0

        def saving() -> bool:
            return any(broken.glob("checkpoints/*tmp*"))

        def wait(process: subprocess.Popen, seconds: float) -> None:
            if process.poll() is not None:
                sys.exit("The run ended by itself.")
            time.sleep(seconds)

        kill_steps = sorted(rng.sample(range(args.steps - SPARED_STEPS), args.kills))
        for kill, step in enumerate(kill_steps):
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
                written = log.stat().st_mtime_ns if log.exists() else 0
                while not log.exists() or log.stat().st_mtime_ns == written:
                    wait(process, 0.2)
                while log.read_text().count("\n") <= step:
                    wait(process, 0.2)
                # Every other kill waits for a save, and the rest come at a random moment.
                while kill % 2 and not saving():
                    wait(process, 0.005)
                time.sleep(0 if kill % 2 else rng.random() / 2)
                process.kill()
            during_saves += saving()
        runs = [ja.load(whole), ja.train(args.recipe, broken, settings)]
        for number, run in enumerate(runs):
            run.export(Path(scratch, str(number)))
        weights = {Path(scratch, name, "model.safetensors").read_bytes() for name in "01"}
        same = len(weights) == 1 and logged(whole) == logged(broken)
    by_tenth = [round(max(part) / 2**20) for part in np.array_split(memory, 10)]
    print(
        json.dumps(
            {
                "identical": same,
                "kills": args.kills,
                "during_saves": during_saves,
                "megabytes": by_tenth,
            }
        )
    )
    sys.exit(not same)


if __name__ == "__main__":
    main()
