"""Keeps what the library can rebuild, such as compiled programs, warm starts and indexes."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxagents.support.files import building, file_digest, write_text

_DIGESTS = ".digests"
_LARGE_FILE_BYTES = 64 << 20


def cache_folder(kind: str) -> Path:
    """Returns the folder for one kind of cached thing. It is safe to delete.

    It lies under `$JAXAGENTS_CACHE`, which by default is `~/.cache/jaxagents`.
    """
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("JAXAGENTS_CACHE") or user_cache / "jaxagents") / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def new_entry(folder: Path) -> Iterator[Path]:
    """Yields a draft folder that becomes the cache entry `folder` when the block ends.

    The entry's files are hashed so that `is_intact` can check them, so it should be small.
    """
    with building(folder) as draft:
        yield draft
        (draft / _DIGESTS).write_text(_digests(draft))


def is_intact(folder: Path) -> bool:
    """Returns whether a cache entry exists as it was written. A damaged one is deleted."""
    if not folder.exists():
        return False  # Another process may be about to put it there.
    record = folder / _DIGESTS
    if record.exists() and record.read_bytes() == _digests(folder).encode():
        return True
    shutil.rmtree(folder, ignore_errors=True)
    return False


def _digests(folder: Path) -> str:
    return json.dumps({file.name: file_digest(file) for file in sorted(folder.glob("[!.]*"))})


def remembered_digest(path: Path) -> str:
    """Returns a file's digest. That of a large file is cached until the file is touched."""
    stat = path.stat()
    if stat.st_size < _LARGE_FILE_BYTES:
        return file_digest(path)
    version = (str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    entry = cache_folder("digests") / hashlib.sha256(repr(version).encode()).hexdigest()[:32]
    if not (entry.exists() and entry.stat().st_size == 32 and entry.read_bytes().isalnum()):
        write_text(entry, file_digest(path))
    return entry.read_text()
