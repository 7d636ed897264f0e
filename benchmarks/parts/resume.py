"""Trains `mhgpo:demo`, kills it, and resumes it. The run's progress goes to stderr."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxagents.config.recipes import build_config
from jaxagents.support.files import read_lines


def run(overrides: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    config = build_config("mhgpo:demo", overrides)
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jaxagents", "train", "mhgpo:demo", "--workdir", folder]
        log, start = Path(folder) / "metrics.jsonl", time.perf_counter()
        with subprocess.Popen([*command, *flags], stdout=subprocess.DEVNULL) as first:
            while first.poll() is None and len(read_lines(log)) <= config.steps // 2:
                time.sleep(0.02)
            first.kill()
        before = read_lines(log)
        yield {
            "killed_after_step": len(before),
            "seconds": time.perf_counter() - start,
            "passed": config.steps // 2 < len(before) < config.steps,
        }
        code = subprocess.call([*command, *flags], stdout=subprocess.DEVNULL)
        after, evaluations = read_lines(log), read_lines(Path(folder) / "evals.jsonl")
    yield {
        "seconds": time.perf_counter() - start,
        "scores": {line["step"]: line["score"] for line in evaluations},
        "repeats_exactly": [m["loss"] for m in before] == [m["loss"] for m in after[: len(before)]],
        "last_step": after[-1:]
        and {k: v for k, v in after[-1].items() if "fused" in k or "gap" in k},
        "passed": code == 0 and [line["step"] for line in after] == [*range(1, config.steps + 1)],
    }
