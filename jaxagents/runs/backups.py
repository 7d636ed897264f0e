"""Keeps what a resume replaces, and a backup of the small files that it cannot do without."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from jaxagents.support.files import read_lines, write_text, writing
from jaxagents.support.hub import read_json
from jaxagents.support.progress import say
from jaxagents.types.errors import UserError

_BACKED_UP = ("config.json", "metrics.jsonl", "evals.jsonl", "teacher.json")


def backup_of(file: Path) -> Path:
    """Returns where the backup of one of a run's files is kept."""
    return file.parent / "backup" / f"{file.name}.bak"


def back_up(run: Path) -> None:
    """Makes each backup a copy of its file."""
    for file in (run / name for name in _BACKED_UP):
        if file.exists():
            write_text(backup_of(file), file.read_text(encoding="utf-8"))
        else:
            backup_of(file).unlink(missing_ok=True)


def intact(file: Path) -> Path:
    """Returns the file, or its backup if that holds more."""
    is_log = file.suffix == ".jsonl"

    def size(path: Path) -> int:
        with suppress(UserError):
            return len(read_lines(path)) if is_log else bool(read_json(path))
        return -1

    return backup_of(file) if size(backup_of(file)) > max(size(file), 0) else file


def restore(run: Path) -> None:
    """Puts backups in the place of damaged logs."""
    for file in (run / name for name in _BACKED_UP[1:]):
        if intact(file) != file:
            say(f"{file} was damaged, and is restored from its backup.")
            set_aside(run, {file: file.read_bytes()} if file.exists() else {})
            write_text(file, backup_of(file).read_text(encoding="utf-8"))


def set_aside(run: Path, contents: Mapping[Path, bytes]) -> None:
    """Copies the run's files, or parts of them, to a new folder under `set_aside/`."""
    if not contents:
        return
    names = (run / "set_aside" / str(number) for number in itertools.count(1))
    folder = next(name for name in names if not name.exists())
    for file, content in contents.items():
        with writing(copy := folder / file.relative_to(run)):
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
    say(f"What the run's logs no longer hold is kept in {folder.relative_to(run)}/.")
