"""Keeps what a resume replaces, and a spare of the small files that it cannot do without."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from jaxagents.support.files import read_lines, write_text, writing
from jaxagents.support.hub import read_json
from jaxagents.support.progress import say
from jaxagents.types.errors import UserError

_SPARED = ("config.json", "metrics.jsonl", "evals.jsonl", "teacher.json")


def spare_of(file: Path) -> Path:
    return file.parent / "backup" / f"{file.name}.bak"


def back_up(run: Path) -> None:
    for file in (run / name for name in _SPARED):
        if file.exists():
            write_text(spare_of(file), file.read_text(encoding="utf-8"))
        else:
            spare_of(file).unlink(missing_ok=True)


def sound(file: Path) -> Path:
    """The file, or its spare if that holds more."""
    is_log = file.suffix == ".jsonl"

    def size(path: Path) -> int:
        with suppress(UserError):
            return len(read_lines(path)) if is_log else bool(read_json(path))
        return -1

    return spare_of(file) if size(spare_of(file)) > max(size(file), 0) else file


def mend(run: Path) -> None:
    """Puts spares in the place of damaged logs."""
    for file in (run / name for name in _SPARED[1:]):
        if sound(file) != file:
            say(f"{file} was damaged, and is restored from its backup.")
            set_aside(run, {file: file.read_bytes()} if file.exists() else {})
            write_text(file, spare_of(file).read_text(encoding="utf-8"))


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
