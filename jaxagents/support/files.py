"""Writes that a crash cannot leave half done."""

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
    """pathlib would take `gs://bucket` for a folder named `gs:`."""
    if "://" in str(path):
        raise UserError(f"{what} needs a local path, not {path}.")
    return Path(path).expanduser()


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """A draft folder that takes the name of `folder` once it is whole."""
    folder = folder.resolve()
    draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}")
    draft.mkdir(parents=True)
    try:
        yield draft
        if not (folder.exists() and any(folder.iterdir())):  # Else another process built it first.
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    os.replace(draft, path)


def write_lines(path: Path, records: Iterable[Any]) -> None:
    write_text(path, "".join(json.dumps(record) + "\n" for record in records))


def append_line(path: Path, record: Any) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The records of a log. A last line that a crash cut short is passed over."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise UserError(f"{path} holds a line that is not JSON: {error}") from error
