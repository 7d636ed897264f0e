"""Keeps the folders of workspaces on disk, and removes those that a killed process left.

A model decides what is in such a folder: links, pipes, or files that nobody may read. So folders
are copied, measured and removed by the system's own programs, none of which follows a link.
"""

import atexit
import fcntl
import os
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from jaxagents.types.errors import ActionError, Outage

_PREFIX = "jaxagents-workspaces-"


class _Shelf:
    """Holds all of this process's folders in one, which is locked for as long as any exists."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._folders: set[Path] = set()
        self._path, self._lock = Path(), -1

    def new_folder(self) -> Path:
        with self._guard:
            if not self._folders:
                # It gets its name only once it is locked, or it would pass for a leftover.
                draft = Path(tempfile.mkdtemp())
                self._lock = os.open(draft, os.O_RDONLY)
                fcntl.flock(self._lock, fcntl.LOCK_EX)
                self._path = draft.rename(draft.with_name(_PREFIX + draft.name))
            folder = Path(tempfile.mkdtemp(dir=self._path))
            self._folders.add(folder)
            return folder

    def remove_folder(self, folder: Path) -> None:
        _remove(folder)
        with self._guard:
            if self._folders == {folder}:
                _remove(self._path)
                os.close(self._lock)
            self._folders.discard(folder)

    def clear(self) -> None:
        for folder in list(self._folders):
            self.remove_folder(folder)


_SHELF = _Shelf()
atexit.register(_SHELF.clear)


def new_folder() -> Path:
    """Returns an empty folder under `$TMPDIR`, which no other user can enter."""
    return _SHELF.new_folder()


def remove_folder(folder: Path) -> None:
    """Removes a folder of `new_folder`, with all that is in it."""
    _SHELF.remove_folder(folder)


def remove_leftovers() -> None:
    """Removes this user's folders whose process has died. A live process holds its lock."""
    for shelf in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            lock = os.open(shelf, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(lock).st_uid == os.geteuid():
                    _remove(shelf)
            finally:
                os.close(lock)


def run_program(*words: str | Path) -> subprocess.CompletedProcess[str]:
    """Runs one of the system's programs, and returns how it ended and what it printed."""
    environment = {"PATH": os.defpath + ":/usr/sbin", "LC_ALL": "C"}
    return subprocess.run(words, capture_output=True, text=True, errors="replace", env=environment)


def _with_access(folder: Path, *words: str | Path) -> subprocess.CompletedProcess[str]:
    """Runs a program on a folder. If it fails, the owner gets back access, and it runs again."""
    if (ran := run_program(*words)).returncode:
        run_program("chmod", "-R", "u+rwX", folder)
        ran = run_program(*words)
    return ran


def _remove(folder: Path) -> None:
    _with_access(folder, "rm", "-rf", folder)


def copy_contents(source: Path, target: Path) -> None:
    """Copies what is in one workspace's folder into another's. A link stays a link."""
    if (ran := _with_access(source, "cp", "-af", f"{source}/.", target)).returncode:
        cause = ran.stderr.partition("\n")[0].rpartition(": ")[2]
        is_the_models_doing = cause == "File name too long"
        kind = ActionError if is_the_models_doing else Outage
        raise kind(f"The workspace could not be copied: {cause}")


def disk_bytes(folder: Path, is_in_use: bool = False) -> int:
    """Returns the space that a folder takes. One that is in use is only read, and never changed."""
    words = ("du", "-sk", folder)
    ran = run_program(*words) if is_in_use else _with_access(folder, *words)
    return 1024 * int(ran.stdout.partition("\t")[0] or 0)
