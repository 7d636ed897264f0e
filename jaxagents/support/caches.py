"""Where the library keeps what it can rebuild: compiled programs, warm starts and indexes."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxagents.support.files import building, file_digest, write_text

_DIGESTS = ".digests"
_QUICKLY_HASHED = 64 << 20


def cache_folder(kind: str) -> Path:
    """A folder under `$JAXAGENTS_CACHE`, by default `~/.cache/jaxagents`. Safe to delete."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("JAXAGENTS_CACHE") or user_cache / "jaxagents") / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def new_entry(folder: Path) -> Iterator[Path]:
    """A draft of a small entry, which `is_sound` can check later."""
    with building(folder) as draft:
        yield draft
        (draft / _DIGESTS).write_text(_digests(draft))


def is_sound(folder: Path) -> bool:
    """An entry that is not as it was written is removed, to be built again."""
    if not folder.exists():
        return False
    if (folder / _DIGESTS).exists() and (folder / _DIGESTS).read_bytes() == _digests(
        folder
    ).encode():
        return True
    shutil.rmtree(folder, ignore_errors=True)
    return False


def _digests(folder: Path) -> str:
    return json.dumps({file.name: file_digest(file) for file in sorted(folder.glob("[!.]*"))})


def remembered_digest(path: Path) -> str:
    """A large file is read only once, for as long as it stays untouched."""
    stat = path.stat()
    if stat.st_size < _QUICKLY_HASHED:
        return file_digest(path)
    look = (str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    note = cache_folder("digests") / hashlib.sha256(repr(look).encode()).hexdigest()[:32]
    if not (note.exists() and note.stat().st_size == 32 and note.read_bytes().isalnum()):
        write_text(note, file_digest(path))
    return note.read_text()
