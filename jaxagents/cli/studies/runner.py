"""Trains each arm of a comparison on each seed. Run again, it goes on where it stopped."""

import re
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from jaxagents.config.overrides import parse_flags
from jaxagents.config.recipes import build_config
from jaxagents.runs.comparison.arms import Arms, pool_seeds
from jaxagents.runs.logs.reader import LoggedRun
from jaxagents.support.progress import say
from jaxagents.types.errors import UserError


@dataclass(frozen=True)
class Arm:
    """An Arm is one contender of a comparison: a recipe, with some of its config values changed."""

    name: str
    recipe: str
    flags: Mapping[str, str] = field(default_factory=dict)
    """Config values, as they are written on the command line."""
    teacher: str = ""
    """The name of another arm, whose run of the same seed teaches this one."""


def grid(base_arms: Sequence[Arm], varied: Mapping[str, Sequence[str]]) -> list[Arm]:
    """Returns each arm with each combination of the values, which `varied` lists by config key."""
    arms = []
    for arm, values in product(base_arms, product(*varied.values())):
        changes = dict(zip(varied, values, strict=True))
        suffix = "".join(f" {key}={value}" for key, value in changes.items())
        teacher = arm.teacher and arm.teacher + suffix
        arms.append(Arm(arm.name + suffix, arm.recipe, {**arm.flags, **changes}, teacher))
    return arms


def run_all(
    arms: Sequence[Arm], seeds: Sequence[int], workdir: Path, flags: Mapping[str, str], jobs: int
) -> Arms:
    """Trains each arm on each seed, in `workdir/ARM/seed-N`, and returns the runs by arm.

    `flags` are config values for all arms. `jobs` seeds run at once. Each run has a process, and
    so a peak memory, of its own.
    """

    def folder_of(name: str, seed: int) -> Path:
        return workdir.absolute() / re.sub(r"[^\w=.+-]+", "-", name).strip("-.") / f"seed-{seed}"

    def flags_of(arm: Arm, seed: int) -> dict[str, str]:
        teacher = {"teacher.source": str(folder_of(arm.teacher, seed))} if arm.teacher else {}
        return {**arm.flags, **teacher, **flags, "seed": str(seed)}

    if len({folder_of(arm.name, 0) for arm in arms}) < len(arms):
        raise UserError("Two arms of the comparison have the same name.")
    for arm, seed in product(arms, seeds):  # A typo in the last arm must not wait for the others.
        build_config(arm.recipe, parse_flags(flags_of(arm, seed)))

    stopped = threading.Event()

    def run_seed(seed: int) -> None:
        for arm in sorted(arms, key=lambda arm: bool(arm.teacher)):  # Teachers come first.
            if stopped.is_set():
                return
            command = [arm.recipe, *(f"--config.{k}={v}" for k, v in flags_of(arm, seed).items())]
            try:
                _train(folder_of(arm.name, seed), command)
            except UserError:
                stopped.set()
                raise

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(run_seed, seeds))
    runs_by_arm = {
        arm.name: [LoggedRun(folder_of(arm.name, seed)) for seed in seeds] for arm in arms
    }
    for name, runs in runs_by_arm.items():
        if len(pool_seeds(runs)) > 1:
            raise UserError(
                f"The seeds of {name} began with different settings, or were scored on different "
                "tasks, so they cannot be pooled. Use a new folder."
            )
    return runs_by_arm


def _train(folder: Path, arguments: Sequence[str]) -> None:
    """Runs `jaxagents train`, which takes no step in a finished run and refuses a changed one."""
    say(f"Training {folder}")
    # Without -P, a clone's source folder would hide the installed package, which has the recipes.
    train = [sys.executable, "-P", "-m", "jaxagents", "train"]
    command = [*train, *arguments, "--workdir", str(folder)]
    if subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode:
        raise UserError(f"The run in {folder} stopped. The same command goes on from there.")
    run = LoggedRun(folder)
    # The last step may cross the budget, but the one before it may not.
    tokens = [line["tokens"] for line in run.metrics]
    if len(tokens) > run.config["steps"] or 0 < run.config["token_budget"] <= sum(tokens[:-1]):
        raise UserError(f"The run in {folder} is longer than was asked. Use a new folder.")
