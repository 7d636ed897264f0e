"""Calls a warm start's function, with any task and any of the team's options that it asks for."""

import inspect
from functools import partial

import numpy as np
from ml_collections import ConfigDict

from jaxagents.assembly.datasets import read_datasets
from jaxagents.config.functions import resolve
from jaxagents.data.mixing import TaskStream
from jaxagents.rollout.demonstrations import Demonstration
from jaxagents.types.errors import UserError


class Demonstrator:
    """Gives the demonstrations of each step, where `warm_start.source` is a function.

    A parameter `task` gets the tasks of `warm_start.tasks` in turn, with their gold. A keyword-only
    parameter gets the team's option of that name, so that both can build the same prompts. A
    parameter with a default is left alone.
    """

    def __init__(self, config: ConfigDict) -> None:
        self._section = config.warm_start
        function = resolve("warm_start.source", self._section.source)
        parameters = inspect.signature(function).parameters.values()
        required = {p.name: p.kind is p.KEYWORD_ONLY for p in parameters if p.default is p.empty}
        options = [name for name, is_keyword in required.items() if is_keyword and name != "task"]
        self._function = partial(function, **_team_options(config, options))
        self._tasks = _task_stream(config) if "task" in required else None
        if self._section.tasks and not self._tasks:
            raise UserError("warm_start.tasks is set, but warm_start.source takes no `task`.")

    def of_step(self, step: int) -> list[Demonstration]:
        """Returns the demonstrations of one update, which is counted from 1."""
        rng, size = np.random.default_rng([self._section.seed, step]), self._section.batch
        if self._tasks is None:
            return [shown for _ in range(size) for shown in self._function(rng)]
        tasks = self._tasks.batch(step - 1, size)
        return [shown for task in tasks for shown in self._function(rng, task=task)]


def _team_options(config: ConfigDict, names: list[str]) -> dict[str, object]:
    """Returns the value that the team runs with, for each of these options."""
    if not names:
        return {}
    parameters = inspect.signature(resolve("team", config.team)).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    options = defaults | config.team_options.to_dict()
    if missing := [name for name in names if name not in options]:
        raise UserError(f"warm_start.source takes `{missing[0]}`, and the team has no such option.")
    return {name: options[name] for name in names}


def _task_stream(config: ConfigDict) -> TaskStream:
    sets = read_datasets(config.warm_start.tasks or config.data.train, config)
    if not sets:
        raise UserError("warm_start.source takes a `task`. Set data.train or warm_start.tasks.")
    return TaskStream([data.tasks for data in sets], None, config.warm_start.seed)
