"""Reads and writes local files, in such a way that a crash leaves none half written."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxagents.types.errors import UserError


def local_path(path: str | os.PathLike, what: str) -> Path:
    """Returns `path` with `~` expanded, or says that `what` cannot take a URL.

    pathlib would take `gs://bucket` for a folder named `gs:`.
    """
    if "://" in str(path):
        raise UserError(f"{what} needs a local path, not {path}.")
    return Path(path).expanduser()


@contextmanager
def writing(path: os.PathLike) -> Iterator[None]:
    """Turns a failed write into a `UserError` that names `path`, as the system's often does not."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Mend that, and give the same "
            "command again."
        ) from error


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Yields an empty draft folder, which is renamed to `folder` if the block succeeds."""
    folder = folder.resolve()
    draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}")
    try:
        with writing(folder):
            draft.mkdir(parents=True)
            yield draft
            if not (folder.exists() and any(folder.iterdir())):  # Else another built it first.
                draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    """Replaces a file's content atomically, and makes its folder if need be."""
    draft = path.with_name(f".{path.name}.draft")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8")
        os.replace(draft, path)


def write_lines(path: Path, records: Iterable[Any]) -> None:
    """Replaces a log's content atomically, with a JSON line for each record."""
    write_text(path, "".join(json.dumps(record) + "\n" for record in records))


def append_line(path: Path, record: Any) -> None:
    """Adds a record to the end of a log, as a JSON line."""
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")


def file_digest(path: Path) -> str:
    """Returns the first 32 hexadecimal digits of a file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Returns the records of a log of JSON lines, or none if the file does not exist.

    A last line that a crash cut short is passed over.
    """
    try:
        lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise UserError(f"{path} holds a line that is not JSON: {error}") from error
