"""Kills a small run with SIGKILL, resumes it, and compares the steps that both processes took."""

import os
import signal
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from jaxagents.cli.bench.workloads import continuation, noisy_reward
from jaxagents.cli.check.summary import Report, Result
from jaxagents.distributed import hosts
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.storage import LOCK
from jaxagents.support import progress
from jaxagents.training.stages import train
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Task

SAVED, KILLED, LAST = 3, 5, 6
"""The steps of the checkpoint, of the kill, and of the run's end."""
_SAVE_SECONDS = 120
_COMPARED = ("reward", "grad_norm")
_CONFIG = {
    "model": {"name": "tiny", "dtype": "float32", "fused_attention": False},
    "backend": "accelerator",
    "team": continuation,
    "reward": noisy_reward,
    "data.train": [Task(" ".join(str(number))) for number in range(100, 164)],
    "role": {"max_prompt_tokens": 16, "max_tokens": 8},
    "loss.kl": 0.0,
    # At this rate, weights or moments that were restored wrongly soon give other replies.
    "optimizer.learning_rate": 1e-3,
    "learner.pack_tokens": [512],
    "sampler": {"pool_tokens": 8192, "decode_rows": [32], "prefill_tokens": [512]},
    "checkpoint.every": SAVED,
    "steps": LAST,
}


def train_until_killed(report: Report, folder: str) -> None:
    """Reports the steps' figures, and then kills this process in the middle of its run."""
    progress.silence()
    steps: dict[int, list[float]] = {}

    def on_step(metrics: Mapping[str, Any]) -> None:
        steps[metrics["step"]] = [metrics[key] for key in _COMPARED]
        if metrics["step"] == KILLED:
            _wait_for_checkpoint(folder)
            report({"steps": steps})
            hosts.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        train(_CONFIG, folder, on_step=on_step)
    finally:
        _remove(folder)


def _wait_for_checkpoint(folder: str) -> None:
    """Waits until the checkpoint of step `SAVED`, which is written in the background, exists."""
    deadline = time.monotonic() + _SAVE_SECONDS
    while SAVED not in RunFolder(folder).checkpoints.steps():
        if time.monotonic() > deadline:
            raise UserError(f"A tiny checkpoint was not written within {_SAVE_SECONDS} seconds.")
        time.sleep(0.2)


def check_resume(report: Report, folder: str, before: Mapping[int, list[float]]) -> None:
    """Resumes the killed run, and compares its steps with those `before` the kill."""
    progress.silence()
    after: dict[int, list[float]] = {}

    def on_step(metrics: Mapping[str, Any]) -> None:
        after[metrics["step"]] = [metrics[key] for key in _COMPARED]

    if hosts.is_first():  # A bucket's lock outlives the killed process by two minutes.
        (epath.Path(folder) / LOCK).unlink(missing_ok=True)
    hosts.barrier()
    try:
        train(_CONFIG, folder, on_step=on_step)
        hosts.barrier()
    finally:
        _remove(folder)
    report(compared(before, after))


def compared(before: Mapping[int, list[float]], after: Mapping[int, list[float]]) -> Result:
    """Judges a resume by the figures of each step, from the killed process and from the next."""
    result = {"check": "resume", "passed": False, "steps_after_kill": list(after)}
    if list(after) != list(range(SAVED + 1, LAST + 1)):
        return result | {"error": f"It should have gone on from the checkpoint of step {SAVED}."}
    first, again = (
        np.array([steps[step] for step in range(SAVED + 1, KILLED + 1)])
        for steps in (before, after)
    )
    # A GPU sums in no fixed order, so there a run repeats only up to rounding.
    if not ((first > 0).all() and np.allclose(again, first, rtol=0.01)):
        return result | {"error": f"The steps gave {first.tolist()}, and then {again.tolist()}."}
    return result | {"passed": True, "repeats_exactly": bool((first == again).all())}


def _remove(folder: str) -> None:
    if hosts.is_first():
        epath.Path(folder).rmtree(missing_ok=True)
