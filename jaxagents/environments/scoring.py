"""Holds what every adapter needs: its splits, its package, and the reward that it reported."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from jaxagents.types.errors import UserError, unknown
from jaxagents.types.tree import Episode, Reward, Task

F = TypeVar("F", bound=Callable[..., Any])

_FIRST_SEEDS = {"train": 0, "tune": 1_000_000_000, "test": 2_000_000_000}
_HELD_OUT = 200


def reported_reward(episode: Episode, task: Task) -> Reward:
    """Returns what the team reported with `team.reward`, for an environment that scores itself."""
    if episode.reported is None:
        raise UserError("The reward is what the team reports, and it did not call team.reward.")
    return episode.reported


def brings_tasks(tasks_of: Callable[..., list[Task]]) -> Callable[[F], F]:
    """Returns a decorator that lets a team give the tasks of the sources `team:SPLIT`.

    `tasks_of` takes the split's name, and all of the team's options as keyword arguments.
    """

    def mark(team: F) -> F:
        vars(team)["tasks_of"] = tasks_of
        return team

    return mark


def seeds_of(split: str, size: int) -> range:
    """Returns the seeds of a split. That of `train` has `size`, and no two splits share one."""
    if split not in _FIRST_SEEDS:
        raise unknown("split of an environment", split, _FIRST_SEEDS)
    return range(
        _FIRST_SEEDS[split], _FIRST_SEEDS[split] + (size if split == "train" else _HELD_OUT)
    )


def package(name: str, extra: str) -> ModuleType:
    """Imports an environment's package, or says which extra installs it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(f"This environment needs pip install '.[{extra}]': {error}") from error
