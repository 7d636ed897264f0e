"""Reads and writes an index folder's manifest and arrays, and leaves none half-written."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, cast

import filelock
import numpy as np

from jaxagents.support.files import writing
from jaxagents.support.progress import say
from jaxagents.types.errors import UserError

FORMAT = 1
"""The version of an index folder. It rises if the files, the terms or BM25's parameters change."""
MANIFEST = "index.json"
UNFINISHED = ".unfinished"
"""The suffix of a file that is still being written."""
_FORMAT_KEY = "jaxagents_index_format"


class Damaged(UserError):
    """A file of an index is missing, or is not as it was written."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} is damaged ({cause}). Delete {path.parent} and build it again.")
        self.path = path


@dataclass(frozen=True)
class Manifest:
    """Says what an index folder holds, and what it was built from. It is stored as `index.json`."""

    passages: int = 0
    corpus_digest: str = ""
    """The digest of the passages. It is empty until they have been copied."""
    encoder: str = ""
    """The name of the model that made the vectors. It is empty for BM25."""
    encoder_digest: str = ""
    faiss_factory: str = ""
    """The description of a FAISS index that is built from the vectors, such as `IVF4096,SQ8`."""
    faiss_file: str = ""
    """The absolute path of a FAISS index that was built elsewhere."""
    faiss_file_digest: str = ""
    complete: bool = False

    @property
    def kind(self) -> str:
        """Returns the method of search: `bm25`, `dense` (exact) or `faiss`."""
        if self.faiss_factory or self.faiss_file:
            return "faiss"
        return "dense" if self.encoder else "bm25"

    def describe(self) -> str:
        """Returns what the index was built with, in words for an error."""
        faiss = self.faiss_factory or self.faiss_file
        method = f"the encoder {self.encoder!r}" if self.encoder else "BM25"
        return f"{method} and the FAISS index {faiss!r}" if faiss else method

    def save(self, folder: Path) -> "Manifest":
        """Writes the manifest into an index folder, and returns it."""
        write_json(folder / MANIFEST, {_FORMAT_KEY: FORMAT, **asdict(self)})
        return self

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        """Reads an index folder's manifest. It refuses one that is damaged or of another format."""
        try:
            fields = json.loads((folder / MANIFEST).read_bytes())
            version = fields.pop(_FORMAT_KEY)
            if version == FORMAT:
                return cls(**fields)
        except (FileNotFoundError, ValueError, TypeError, KeyError) as error:
            raise Damaged(folder / MANIFEST, str(error)) from error
        raise UserError(
            f"The index {folder} has format {version}, and this version of jaxagents reads "
            f"format {FORMAT}. Build it again in a new folder."
        )


def is_index(folder: Path) -> bool:
    """Returns whether a folder has our manifest. Documents may have an index.json of their own."""
    try:
        with (folder / MANIFEST).open("rb") as file:
            return _FORMAT_KEY.encode() in file.read(4096)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return False


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yields a file to write, which gets the name `path` only once it is whole and on disk."""
    draft = path.with_name(f"{path.name}.{os.getpid()}{UNFINISHED}")
    try:
        with writing(path):
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, doing: str, wait: bool = True) -> Iterator[bool]:
    """Takes a lock across processes, and yields whether it got it. With `wait` it always does.

    `doing` is what the lock's holder is at, for the message that is shown during a wait.
    """
    lock = filelock.FileLock(path)
    with writing(path):
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            if wait:
                say(f"Waiting for another process that is {doing}")
                lock.acquire()
    try:
        yield lock.is_locked
    finally:
        lock.release()


def write_json(path: Path, value: Any) -> None:
    """Replaces a JSON file at once, or not at all."""
    with atomic_file(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def write_array(path: Path, array: np.ndarray) -> None:
    """Replaces a `.npy` file at once, or not at all."""
    with atomic_file(path) as file:
        # Given the file itself, NumPy writes past Python and loses the cause of a failure.
        np.save(cast(BinaryIO, SimpleNamespace(write=file.write)), array, allow_pickle=False)


def map_array(path: Path) -> np.ndarray:
    """Returns a `.npy` file, memory-mapped. It raises `Damaged` if that is missing or cut short."""
    try:
        # A plain view, since slicing an np.memmap costs more than a small search does.
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except (ValueError, EOFError, FileNotFoundError) as error:
        raise Damaged(path, str(error)) from error
