"""Keeps a corpus's text on disk, where any passage can be read by its row number."""

import hashlib
import json
import mmap
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxagents.retrieval.files import Damaged, atomic_file, map_array, write_array
from jaxagents.support.progress import counting
from jaxagents.types.tree import Passage

_TEXT = "passages.jsonl"
_OFFSETS = "passage_offsets.npy"
_to_json = json.JSONEncoder(ensure_ascii=False).encode


class PassageStore(Sequence[Passage]):
    """Reads the passages of an index folder on demand, like a list.

    They are stored as JSON lines, with an array [passages + 1] of the byte at which each begins.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / _TEXT
        self._offsets = map_array(folder / _OFFSETS)
        if not self._path.is_file() or self._path.stat().st_size != self._offsets[-1]:
            raise Damaged(self._path, "it is missing or its size has changed")
        with self._path.open("rb") as file:
            self._text = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, int):
            return self._parse(self._text[self._offsets[rows] : self._offsets[rows + 1]])
        if rows.step != 1 or not rows:
            return [self[row] for row in rows]
        # Read, not mapped: a pass over the corpus would otherwise count as resident memory.
        with self._path.open("rb") as file:
            file.seek(int(self._offsets[rows.start]))
            return [self._parse(file.readline()) for _ in rows]

    def _parse(self, line: bytes) -> Passage:
        try:
            passage_id, title, text = json.loads(line)
        except (ValueError, TypeError) as error:
            raise Damaged(self._path, str(error)) from error
        return Passage(title, text, passage_id)


def write_store(passages: Iterable[Passage], folder: Path) -> tuple[int, str]:
    """Copies the passages into `folder`, and returns their count and their `corpus_digest`."""
    digest = hashlib.sha256()
    offsets = array("q", [0])
    with atomic_file(folder / _TEXT) as file:
        for line in _lines(passages):
            digest.update(line)
            offsets.append(offsets[-1] + file.write(line))
    write_array(folder / _OFFSETS, np.asarray(offsets))
    return len(offsets) - 1, digest.hexdigest()


def corpus_digest(passages: Iterable[Passage]) -> str:
    """Returns a digest of the passages and their order, whatever file they came from."""
    digest = hashlib.sha256()
    for line in _lines(passages):
        digest.update(line)
    return digest.hexdigest()


def _lines(passages: Iterable[Passage]) -> Iterator[bytes]:
    with counting("Reading passages", None) as advance:
        for count, passage in enumerate(passages, 1):
            line = _to_json([passage.id, passage.title, passage.text]) + "\n"
            # Scraped text holds lone surrogates, which this turns into JSON's own escapes.
            yield line.encode(errors="backslashreplace")
            if count % 1000 == 0:
                advance(by=1000)


def searchable_text(passage: Passage) -> str:
    """Returns what is indexed of a passage: its title, if it has one, and its text."""
    return f"{passage.title}\n{passage.text}" if passage.title else passage.text


def hits_at(passages: Sequence[Passage], rows: np.ndarray, scores: np.ndarray) -> list[Passage]:
    """Returns the passages at `rows` [k], with their `scores` [k]. A negative row is no hit."""
    pairs = zip(rows.tolist(), scores.tolist(), strict=True)
    hits = ((passages[row], score) for row, score in pairs if row >= 0)
    return [Passage(hit.title, hit.text, hit.id, score) for hit, score in hits]
