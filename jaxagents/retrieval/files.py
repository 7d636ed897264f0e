"""Writing and reading an index's files so that a killed build leaves none half-written."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import numpy as np

from jaxagents.support.progress import say
from jaxagents.types.errors import UserError

UNFINISHED = ".unfinished"


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A file that gets its name only once it is whole and on disk."""
    draft = path.with_name(f"{path.name}.{os.getpid()}{UNFINISHED}")
    try:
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
        np.save(file, array, allow_pickle=False)


def map_array(path: Path) -> np.ndarray:
    try:
        # A plain view, since slicing an np.memmap costs more than a small search does.
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except (ValueError, EOFError, FileNotFoundError) as error:
        raise damaged(path, str(error)) from error


def damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is damaged ({cause}). Delete {path.parent} and build it again.")
