"""Kills a small run with SIGKILL, resumes it, and compares the steps that both processes took."""

import os
import signal
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from etils import epath

from jaxagents.api import train
from jaxagents.cli.bench.workloads import continuation, noisy_reward
from jaxagents.cli.check.summary import Report, Result, outcome
from jaxagents.distributed import hosts
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.storage import LOCK
from jaxagents.support import progress
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Task

Steps = dict[int, list[float]]
"""The compared figures of each step, by its number."""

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

    def kill(steps: Steps) -> None:
        if KILLED in steps:
            _wait_for_checkpoint(folder)
            report({"steps": steps})
            hosts.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    _train(folder, after_step=kill)


def _train(folder: str, after_step: Callable[[Steps], None] = lambda steps: None) -> Steps:
    """Trains the small run to its end and removes its folder. Returns the steps that it took."""
    progress.silence()
    steps: Steps = {}

    def on_step(metrics: Mapping[str, Any]) -> None:
        steps[metrics["step"]] = [metrics[key] for key in _COMPARED]
        after_step(steps)

    try:
        train(_CONFIG, folder, on_step=on_step)
        hosts.barrier()
    finally:
        if hosts.is_first():
            epath.Path(folder).rmtree(missing_ok=True)
    return steps


def _wait_for_checkpoint(folder: str) -> None:
    """Waits until the checkpoint of step `SAVED`, which is written in the background, exists."""
    deadline = time.monotonic() + _SAVE_SECONDS
    while SAVED not in RunFolder(folder).checkpoints.steps():
        if time.monotonic() > deadline:
            raise UserError(f"A tiny checkpoint was not written within {_SAVE_SECONDS} seconds.")
        time.sleep(0.2)


def check_resume(report: Report, folder: str, before: Steps) -> None:
    """Resumes the killed run, and compares its steps with those `before` the kill."""
    if hosts.is_first():  # A bucket's lock outlives the killed process by two minutes.
        (epath.Path(folder) / LOCK).unlink(missing_ok=True)
    hosts.barrier()
    report(compared(before, _train(folder)))


def compared(before: Steps, after: Steps) -> Result:
    """Judges a resume by the figures of each step, from the killed process and from the next."""
    result = partial(outcome, "resume", steps_after_kill=list(after))
    if list(after) != list(range(SAVED + 1, LAST + 1)):
        return result(f"It should have gone on from the checkpoint of step {SAVED}.")
    first = np.array([before[step] for step in range(SAVED + 1, KILLED + 1)])
    again = np.array([after[step] for step in range(SAVED + 1, KILLED + 1)])
    # A GPU sums in no fixed order, so there a run repeats only up to rounding.
    if not ((first > 0).all() and np.allclose(again, first, rtol=0.01)):
        return result(f"The steps gave {first.tolist()}, and then {again.tolist()}.")
    return result(repeats_exactly=bool((first == again).all()))
