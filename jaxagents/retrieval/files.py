"""Writing and reading an index's files so that a killed build leaves none half-written."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, cast

import filelock
import numpy as np

from jaxagents.support.progress import say
from jaxagents.types.errors import UserError

UNFINISHED = ".unfinished"


class Damaged(UserError):
    """A file of an index is missing, or is not as it was written."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} is damaged ({cause}). Delete {path.parent} and build it again.")
        self.path = path


@contextmanager
def naming_failure(path: Path) -> Iterator[None]:
    """The system's error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Make room there or allow the write, "
            "and run the same command to go on."
        ) from error


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A file that gets its name only once it is whole and on disk."""
    draft = path.with_name(f"{path.name}.{os.getpid()}{UNFINISHED}")
    try:
        with naming_failure(path):
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, doing: str, wait: bool = True) -> Iterator[bool]:
    """Yields whether this process holds the lock. It always does if it may wait."""
    lock = filelock.FileLock(path)
    with naming_failure(path):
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
    with writing(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def write_array(path: Path, array: np.ndarray) -> None:
    with writing(path) as file:
        # Given the file itself, NumPy writes past Python and loses the cause of a failure.
        np.save(cast(BinaryIO, SimpleNamespace(write=file.write)), array, allow_pickle=False)


def map_array(path: Path) -> np.ndarray:
    try:
        # A plain view, since slicing an np.memmap costs more than a small search does.
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except (ValueError, EOFError, FileNotFoundError) as error:
        raise Damaged(path, str(error)) from error
