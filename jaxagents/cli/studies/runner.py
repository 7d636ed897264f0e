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
from jaxagents.runs.comparison import Arms, pool_seeds
from jaxagents.runs.logged import LoggedRun
from jaxagents.support.progress import say
from jaxagents.types.errors import UserError


@dataclass(frozen=True)
class Arm:
    name: str
    recipe: str
    flags: Mapping[str, str] = field(default_factory=dict)
    """Config values, as they are written on the command line."""
    teacher: str = ""
    """Another arm, whose run of the same seed teaches this one."""


def grid(recipes: Sequence[Arm], varied: Mapping[str, Sequence[str]]) -> list[Arm]:
    """Each arm with each combination of the values."""
    arms = []
    for arm, values in product(recipes, product(*varied.values())):
        own = dict(zip(varied, values, strict=True))
        suffix = "".join(f" {key}={value}" for key, value in own.items())
        teacher = arm.teacher and arm.teacher + suffix
        arms.append(Arm(arm.name + suffix, arm.recipe, {**arm.flags, **own}, teacher))
    return arms


def run_all(
    arms: Sequence[Arm], seeds: Sequence[int], workdir: Path, flags: Mapping[str, str], jobs: int
) -> Arms:
    """Each run has a process, and so a peak memory, of its own. `jobs` seeds run at once."""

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
        for arm in sorted(arms, key=lambda arm: bool(arm.teacher)):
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
    done = {arm.name: [LoggedRun(folder_of(arm.name, seed)) for seed in seeds] for arm in arms}
    for name, runs in done.items():
        if len(pool_seeds(runs)) > 1:
            raise UserError(
                f"The seeds of {name} began with different settings, or were scored on different "
                "tasks, so they cannot be pooled. Use a new folder."
            )
    return done


def _train(folder: Path, arguments: Sequence[str]) -> None:
    """`train` takes no step in a finished run, and refuses one that has changed."""
    say(f"Training {folder}")
    # Without -P, a clone's source folder would hide the installed package, which has the recipes.
    train = [sys.executable, "-P", "-m", "jaxagents", "train"]
    command = [*train, *arguments, "--workdir", str(folder)]
    if subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode:
        raise UserError(f"The run in {folder} stopped. The same command goes on from there.")
    run = LoggedRun(folder)
    tokens = [line["tokens"] for line in run.metrics]
    if len(tokens) > run.config["steps"] or 0 < run.config["token_budget"] <= sum(tokens[:-1]):
        raise UserError(f"The run in {folder} is longer than was asked. Use a new folder.")
