"""Reads the task sets that a config names."""

import inspect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxagents.config.functions import IN_MEMORY, resolve, with_options
from jaxagents.config.overrides import with_defaults
from jaxagents.data.formats.tfds import require_split
from jaxagents.data.ranges import bounds, require_in_range, without_range
from jaxagents.data.reading import read_source
from jaxagents.data.tasks.whole_file import Reading
from jaxagents.demo import worlds
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Task

OF_THE_TEAM = "team:"


@dataclass(frozen=True)
class Dataset:
    """Holds one named set of tasks, and how it was read if it came from a file."""

    name: str
    tasks: Sequence[Task]
    reading: Reading | None = None


def read_datasets(sources: Any, config: ConfigDict, *, held_out: bool = False) -> list[Dataset]:
    """Returns the sets in `sources`, which is a source, a list of sources, or a list of tasks."""
    if isinstance(sources, list) and sources and all(isinstance(s, Task) for s in sources):
        numbered = [replace(task, id=task.id or str(n)) for n, task in enumerate(sources)]
        return [Dataset("tasks", numbered)]
    names = [sources] if isinstance(sources, str) else sources
    if not all(isinstance(name, str) for name in names):
        raise UserError("Data is a source, a list of sources, or a list of jaxagents.Task.")
    names = [name for name in dict.fromkeys(names) if name and name != IN_MEMORY]
    labels = Counter(map(_label, names))
    return [
        _read(_label(name) if labels[_label(name)] == 1 else name, name, config, held_out)
        for name in names
    ]


def read_named_sets(key: str, sources: Any, config: ConfigDict) -> list[Dataset]:
    """Returns the sets that `sources` names, or else those of the config's `key`."""
    sources = config[key] if sources is None else sources
    if sources == IN_MEMORY:
        raise UserError(
            f"The run's {key} was a Python list of tasks, which a run folder does not hold. Name "
            "a file with --data, or pass the list as `data` in Python. To see the untrained team "
            "on those tasks, name the recipe in place of the run."
        )
    checked = with_defaults({key: sources})["data"][key.removeprefix("data.")]
    return read_datasets(checked, config, held_out=key == "data.eval")


def _read(name: str, source: str, config: ConfigDict, held_out: bool) -> Dataset:
    if source.startswith(worlds.PREFIX):
        return Dataset(name, _tasks_of_world(source))
    if source.startswith(OF_THE_TEAM):
        return Dataset(name, _tasks_of_team(source, config))
    if held_out:
        require_split(source)
    limit = config.data.eval_limit if held_out else 0
    reading = read_source(source, dict(config.data.fields), limit, pooled=not config.data.corpus)
    return Dataset(name, reading.tasks, reading)


def _tasks_of_world(source: str) -> list[Task]:
    """Returns a split of a generated world, or the part of it that a range names."""
    name, written = without_range(source)
    tasks = worlds.world_tasks(name.removeprefix(worlds.PREFIX))
    require_in_range(source, len(tasks))
    start, stop = bounds(written or "[:]")
    return tasks[start:stop]


def _tasks_of_team(source: str, config: ConfigDict) -> list[Task]:
    """Returns a split of the tasks that an environment's team brings."""
    team = resolve("team", config.team)
    if not hasattr(team, "tasks_of"):
        raise UserError(f"{source} needs a team that brings its tasks, as an environment's does.")
    bound = with_options(team, config.team_options.to_dict(), "team_options")
    parameters = inspect.signature(bound).parameters.values()
    options = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    if not (tasks := team.tasks_of(source.removeprefix(OF_THE_TEAM), **options)):
        raise UserError(f"{source} holds no tasks.")
    return tasks


def _label(source: str) -> str:
    """Returns a set's name: its file's folder and name, as most files are called test or dev."""
    name, written = without_range(source)
    path = Path(name)
    return "/".join(path.absolute().parts[-2:]).lstrip("/") + written if path.is_file() else source
