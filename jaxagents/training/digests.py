"""Digests of a run's data and corpus, by which a resume knows that it is the same run."""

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
from jaxagents.rollout.tools import describe
from jaxagents.runs.inputs import Inputs, changed_files
from jaxagents.support.caches import remembered_digest
from jaxagents.support.progress import say
from jaxagents.training.datasets import Dataset


def tasks_digest(datasets: Sequence[Dataset]) -> str:
    """Covers all that a team or a reward can see of the tasks, but for their ids."""
    hashed = hashlib.sha256()
    for number, data in enumerate(datasets):
        for task in data.tasks:
            passages = [list(map(str, some)) for some in (task.passages, task.evidence)]
            seen = [number, task.question, task.answers, passages, describe([task.info, task.gold])]
            hashed.update(json.dumps(seen).encode())
    return hashed.hexdigest()


def data_digests(config: ConfigDict, datasets: Sequence[Dataset]) -> list[str]:
    """By bytes where there are any, so that a better reader leaves them as they are."""
    digests = [_bytes_digest(source) for source in _names(config.data.train)]
    if len(digests) != len(datasets):  # Tasks in memory.
        digests = [""] * len(datasets)
    return [own or tasks_digest([data]) for own, data in zip(digests, datasets, strict=True)]


def changed_data(before: Inputs, now: Inputs, source: Any, config: ConfigDict) -> list[str]:
    """`source` is the `data.train` that the run stored."""
    if before.tasks == now.tasks:
        return []
    if before.data is None:  # With no digest of their bytes, files are known by their paths.
        old, new = (list(map(_located, _names(one))) for one in (source, config.data.train))
        same = old == new and any(files for files, _ in old)
    else:
        same = before.data == now.data
    if not same:
        return [f"data.train holds other tasks than {source!r} did"]
    say(f"{source} now reads differently than when the run began. It goes on with today's tasks.")
    return []


def corpus_digests(source: Any) -> dict[str, str]:
    """Empty for a server, and for any other corpus whose files cannot be told."""
    if not isinstance(source, str):
        return {"the passages": _joined([[passage.title, passage.text] for passage in source])}
    if not source or "://" in source:
        return {}
    root = Path(source).expanduser().absolute()
    files = [root / "passages.jsonl"] if is_index(root) else corpus_files(source)
    folder = root if root.is_dir() else None
    return {str(f.relative_to(folder or f.parent)): remembered_digest(f) for f in files}


def changed_corpus(before: Inputs, now: Inputs) -> list[str]:
    if not (names := before.corpus and changed_files(before.corpus, now.corpus)):
        return []
    more = f" and {len(names) - 3} more" * (len(names) > 3)
    return [f"data.corpus has changed, in {', '.join(names[:3])}{more}"]


def _names(sources: Any) -> list[str]:
    listed = [sources] if isinstance(sources, str) else sources
    return list(dict.fromkeys(name for name in listed if name and isinstance(name, str)))


def _bytes_digest(source: str) -> str:
    files, written = _located(source)
    parts = [*map(remembered_digest, files), *([bounds(written)] if written else [])]
    return _joined(parts) if files else ""


def _located(source: str) -> tuple[list[Path], str]:
    """Its files, and its range if it has one."""
    name, written = without_range(source)
    if name.startswith("hf:"):
        return [path for _, path in hub_files(name)], written
    path = Path(name).expanduser()
    return [path.resolve()] if path.is_file() else [], written


def _joined(parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
