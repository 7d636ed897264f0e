"""The task sets that a config names, and the corpus that each of them searches."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxagents.errors import UserError
from jaxagents.retrieval.batching import BatchedSearch
from jaxagents.retrieval.opening import open_retriever
from jaxagents.rollout.setting import Search
from jaxagents.tasks import world
from jaxagents.tasks.corpus import pool_passages
from jaxagents.tasks.reading import read_tasks
from jaxagents.tree import Passage, Task

IN_MEMORY = "<in memory>"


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
    if source.startswith(world.PREFIX):
        return world.world_tasks(source.removeprefix(world.PREFIX))
    return read_tasks(source, dict(config.data.fields) or None)


def _label(source: str) -> str:
    """A file's folder and name, as most files are called test or dev."""
    path = Path(source)
    return "/".join(path.absolute().parts[-2:]).lstrip("/") if path.is_file() else source


def stored_source(value: Any) -> Any:
    """How a run folder names data, so that it is found from any working folder."""
    if isinstance(value, list):
        names_only = all(isinstance(item, str) for item in value)
        return [stored_source(item) for item in value] if names_only else IN_MEMORY
    return str(Path(value).absolute()) if value and Path(value).exists() else value


def digest(datasets: Sequence[Dataset]) -> str:
    content = [[(task.question, task.answers) for task in data.tasks] for data in datasets]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


class Corpora:
    """Opens each corpus once. `data.corpus` serves every set; without it, paragraphs are pooled."""

    def __init__(self, config: ConfigDict) -> None:
        self._source, self._encoder = config.data.corpus, config.data.encoder
        self._config = config
        self._opened: dict[str, Search] = {}

    def for_sets(self, datasets: Sequence[Dataset]) -> tuple[str, Search | None]:
        """A description of the corpus, and its search tool."""
        if self._source == IN_MEMORY:
            raise UserError("The run's corpus was a list in memory. Pass data.corpus again.")
        if self._source:
            name = self._source if isinstance(self._source, str) else "the given passages"
            return name, self._open(name, self._source)
        name = "paragraphs of " + ", ".join(data.name for data in datasets)
        passages = pool_passages(task for data in datasets for task in data.tasks)
        if not passages:
            return "none", None
        return name, self._open(f"{name} {hash(tuple(passages))}", passages)

    def of_run(self) -> tuple[str, Search | None]:
        """The corpus for questions that bring no paragraphs: that of all the run's data."""
        data = self._config.data
        sources = [] if self._source else [data.train, data.eval]
        return self.for_sets([one for s in sources for one in read_datasets(s, self._config)])

    def _open(self, key: str, source: Any) -> Search:
        if key not in self._opened:
            if not isinstance(source, str) and not all(isinstance(p, Passage) for p in source):
                raise UserError("data.corpus is one source, or a list of jaxagents.Passage.")
            self._opened[key] = BatchedSearch(open_retriever(source, encoder=self._encoder))
        return self._opened[key]
