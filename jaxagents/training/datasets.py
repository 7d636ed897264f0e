"""The task sets that a config names."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxagents.config.functions import IN_MEMORY
from jaxagents.data.reading import read_tasks
from jaxagents.demo import worlds
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Task


@dataclass(frozen=True)
class Dataset:
    name: str
    tasks: Sequence[Task]


def read_datasets(sources: Any, config: ConfigDict) -> list[Dataset]:
    """`sources` is a source, a list of sources, or a list of tasks."""
    if isinstance(sources, list) and sources and all(isinstance(s, Task) for s in sources):
        numbered = [replace(task, id=task.id or str(n)) for n, task in enumerate(sources)]
        return [Dataset("tasks", numbered)]
    names = [sources] if isinstance(sources, str) else sources
    if not all(isinstance(name, str) for name in names):
        raise UserError("Data is a source, a list of sources, or a list of jaxagents.Task.")
    names = [name for name in dict.fromkeys(names) if name and name != IN_MEMORY]
    labels = Counter(map(_label, names))
    return [
        Dataset(_label(name) if labels[_label(name)] == 1 else name, _read(name, config))
        for name in names
    ]


def _read(source: str, config: ConfigDict) -> list[Task]:
    if source.startswith(worlds.PREFIX):
        return worlds.world_tasks(source.removeprefix(worlds.PREFIX))
    return read_tasks(source, dict(config.data.fields) or None)


def _label(source: str) -> str:
    """A file's folder and name, as most files are called test or dev."""
    path = Path(source)
    return "/".join(path.absolute().parts[-2:]).lstrip("/") if path.is_file() else source
