"""Takes digests of a run's data and corpus, by which a resume knows that it is the same run."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxagents.data.corpus import corpus_files
from jaxagents.data.formats.hub import hub_files
from jaxagents.data.ranges import bounds, without_range
from jaxagents.retrieval.files import is_index
from jaxagents.runs import migration
from jaxagents.runs.inputs import Inputs, changed_files
from jaxagents.support.caches import remembered_digest
from jaxagents.support.describe import describe
from jaxagents.support.progress import say
from jaxagents.types.tree import Task


def tasks_digest(task_sets: Sequence[Sequence[Task]]) -> str:
    """Returns a digest of all that a team or a reward can see of the tasks, but for their ids."""
    hashed = hashlib.sha256()
    for number, tasks in enumerate(task_sets):
        for task in tasks:
            passages = [list(map(str, task.passages)), list(map(str, task.evidence))]
            seen = [number, task.question, task.answers, passages, describe([task.info, task.gold])]
            hashed.update(json.dumps(seen).encode())
    return hashed.hexdigest()


def data_digests(config: ConfigDict, task_sets: Sequence[Sequence[Task]]) -> list[str]:
    """Returns a digest of each training set.

    It is of the set's bytes where there are any, so that a better reader leaves it as it is.
    """
    of_bytes = [_bytes_digest(source) for source in _names(config.data.train)]
    if len(of_bytes) != len(task_sets):  # The tasks are in memory.
        of_bytes = [""] * len(task_sets)
    return [d or tasks_digest([tasks]) for d, tasks in zip(of_bytes, task_sets, strict=True)]


def changed_data(before: Inputs, now: Inputs, source: Any, config: ConfigDict) -> list[str]:
    """Returns how the training data has changed. `source` is the `data.train` that was stored."""
    if before.tasks == now.tasks:
        return []

    def are_same_files() -> bool:
        old, new = (list(map(_located, _names(names))) for names in (source, config.data.train))
        return old == new and any(files for files, _ in old)

    if not migration.has_same_data(before.data, now.data, are_same_files):
        return [f"data.train holds other tasks than {source!r} did"]
    say(f"{source} now reads differently than when the run began. It goes on with today's tasks.")
    return []


def corpus_digests(source: Any) -> dict[str, str]:
    """Returns the digest of each of a corpus's files. A server's files cannot be told."""
    if not isinstance(source, str):
        return {"the passages": _joined([[passage.title, passage.text] for passage in source])}
    if not source or "://" in source:
        return {}
    root = Path(source).expanduser().absolute()
    files = [root / "passages.jsonl"] if is_index(root) else corpus_files(source)
    folder = root if root.is_dir() else None
    return {str(f.relative_to(folder or f.parent)): remembered_digest(f) for f in files}


def changed_corpus(before: Inputs, now: Inputs) -> list[str]:
    """Returns how the corpus has changed, if its files were known."""
    if not (names := before.corpus and changed_files(before.corpus, now.corpus)):
        return []
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return [f"data.corpus has changed, in {', '.join(names[:3])}{more}"]


def _names(sources: Any) -> list[str]:
    listed = [sources] if isinstance(sources, str) else sources
    return list(dict.fromkeys(name for name in listed if name and isinstance(name, str)))


def _bytes_digest(source: str) -> str:
    files, written = _located(source)
    parts = [*map(remembered_digest, files), *([bounds(written)] if written else [])]
    return _joined(parts) if files else ""


def _located(source: str) -> tuple[list[Path], str]:
    """Returns a source's files, and its range if it has one."""
    name, written = without_range(source)
    if name.startswith("hf:"):
        return [path for _, path in hub_files(name)], written
    path = Path(name).expanduser()
    return [path.resolve()] if path.is_file() else [], written


def _joined(parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
