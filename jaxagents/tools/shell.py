"""Runs shell commands in a folder that lasts, under the sandbox's guards."""

import itertools
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from jaxagents.tools import folders, sandbox
from jaxagents.types.errors import ActionError, Outage, UserError

Files = Mapping[str, str | bytes]
"""Files map each relative path to its content."""

_PROGRAM = Path(__file__).with_name("inside_workspace.py").read_text()
_ROOT = "/root_file_system"
_OUR_FOLDERS = ("workspace", "hidden", "tmp", "proc", "dev")
_MOST_PRINTED_BYTES = 64 << 20
_MOST_COMMAND_BYTES = 120_000  # Linux takes no argument of over 128 KB.
_SECONDS_BETWEEN_DISK_CHECKS = 0.25
_SHARED_MEMORY_BYTES = 64 << 20
_IDENTITY = {
    **dict.fromkeys(("USER", "GIT_AUTHOR_NAME", "GIT_COMMITTER_NAME"), "agent"),
    "EMAIL": "agent@localhost",
}
_STOPPED = 124  # This is the status that `timeout` gives.
_numbers = itertools.count(64)  # The sandbox's slots have the lower ones.


@dataclass(frozen=True)
class ShellLimits:
    """Holds the most that a workspace may use. `Team.workspace` explains each."""

    seconds: float = 60.0
    output_bytes: int = 16_000
    disk_megabytes: int = 1024
    megabytes: int = 4096
    processes: int = 256


@dataclass(frozen=True)
class CommandResult:
    """Holds how a command ended. `str(result)` is what a model is shown.

    Attributes:
        output: What it printed on stdout and stderr, with a note on any limit that it met.
        status: Its exit status. It is 124 if a limit stopped it.
    """

    output: str
    status: int

    def __str__(self) -> str:
        if self.status:
            return f"{self.output.rstrip()}\n[exit status {self.status}]".lstrip("\n")
        return self.output or "[no output]"


def check_files(files: Files) -> None:
    """Refuses files that are not text or bytes, or whose paths would leave their folder."""
    for name, content in files.items():
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise UserError(f"A workspace's file needs a path inside it, and {name!r} is not one.")
        if not isinstance(content, str | bytes):
            raise UserError(f"The workspace's file {name!r} must be text or bytes.")
        if any(str(folder) in files for folder in path.parents):
            raise UserError(f"The workspace's file {name!r} lies in a folder that is also a file.")


def _write(files: Files, folder: Path) -> None:
    """Writes files into a folder that no command has touched, and so has no links."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


class Snapshot:
    """Holds a copy of a shell's files, until it is closed."""

    def __init__(self, source: Path) -> None:
        self.path = folders.new_folder()
        try:
            folders.copy_contents(source, self.path)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Removes the copy."""
        folders.remove_folder(self.path)


class Shell:
    """Runs commands on one copy of a workspace's files. It is the environment of a `Workspace`.

    Args:
        files: What it starts with: a folder to copy, or the files themselves.
        root: An unpacked root file system, in place of this machine's programs.
        limits: What it may use.
    """

    def __init__(self, files: Path | Files, root: Path | None, limits: ShellLimits) -> None:
        self._files, self._root, self._limits = files, root, limits
        self._is_isolated = sandbox.require_isolation()
        # Processes are limited by user, so under root each shell is a user of its own.
        self._user = (
            sandbox.user_of(next(_numbers)) if self._is_isolated and not os.geteuid() else 0
        )
        self._folder = folders.new_folder()
        self._is_filled = False  # A shell that is about to be restored needs no starting files.
        self._is_full = False

    def run(self, command: str, hidden: Files | None = None) -> CommandResult:
        """Runs a command. The `hidden` files are there for it alone, and are read-only."""
        if "\0" in command or len(command.encode(errors="replace")) > _MOST_COMMAND_BYTES:
            raise ActionError(f"A command has at most {_MOST_COMMAND_BYTES} bytes, and no NUL.")
        with sandbox.free_core(), _folder_of(hidden) as hidden_folder:
            if not self._is_filled:
                self._fill()
            output, status, stopped_by = self._execute(command, hidden_folder)
            self._is_full = self._is_over_disk_limit()
        notes = [f"[The command was stopped, as {stopped_by}.]"] if stopped_by else []
        if self._is_full:
            notes.append(
                f"[The workspace is over its limit of {self._limits.disk_megabytes} MB. "
                "No file can grow until some are deleted.]"
            )
        if notes:
            output = "\n".join([*output.splitlines(), *notes])
        return CommandResult(output, _STOPPED if stopped_by else status)

    def snapshot(self) -> Snapshot:
        """Returns a copy of the files as they are now."""
        if not self._is_filled:
            self._fill()
        return Snapshot(self._folder)

    def restore(self, snapshot: Snapshot) -> None:
        """Gives a new shell the files of a snapshot."""
        folders.copy_contents(snapshot.path, self._folder)
        self._take_files()

    def close(self) -> None:
        """Removes the files."""
        folders.remove_folder(self._folder)

    def _fill(self) -> None:
        work = self._folder / "workspace"
        for folder in (work, self._folder / "tmp"):
            folder.mkdir(exist_ok=True)
        if not isinstance(self._files, Path):
            _write(self._files, work)
        elif (ran := folders.run_program("cp", "-a", f"{self._files}/.", work)).returncode:
            cause = ran.stderr.partition("\n")[0]
            raise UserError(f"A workspace cannot start from {self._files}: {cause}")
        else:  # The source may be a read-only data set.
            folders.run_program("chmod", "-R", "u+w", work)
        self._take_files()
        if self._is_full:
            raise UserError(
                f"A workspace's starting files take over {self._limits.disk_megabytes} MB. "
                "Raise its disk_megabytes."
            )

    def _take_files(self) -> None:
        if self._user:
            folders.run_program("chown", "-hR", f"{self._user}:{self._user}", self._folder)
        user, group = self._user or os.getuid(), self._user or os.getgid()
        accounts = {"passwd": f"agent:x:{user}:{group}::/tmp:/bin/sh", "group": f"agent:x:{group}:"}
        for name, line in {**accounts, "hosts": "127.0.0.1 localhost"}.items():
            (self._folder / name).write_text(f"{line}\n")
            (self._folder / name).chmod(0o644)
        self._is_filled = True
        self._is_full = self._is_over_disk_limit()

    def _is_over_disk_limit(self, is_in_use: bool = False) -> bool:
        return folders.disk_bytes(self._folder, is_in_use) > self._limits.disk_megabytes << 20

    def _execute(self, command: str, hidden: Path | None) -> tuple[str, int, str]:
        """Returns a command's output, its status, and why it was stopped, if it was."""
        limits, is_isolated = self._limits, self._is_isolated
        numbers = (
            self._user,
            0 if self._is_full else limits.disk_megabytes << 20,
            limits.megabytes << 20 if sys.platform == "linux" else 0,
            limits.processes if is_isolated else 0,  # Otherwise it would count all the user's.
        )
        work = self._folder / "workspace"
        work.chmod(work.stat().st_mode | 0o700)  # The last command may have shut the next one out.
        place = [_ROOT if self._root else "", "/workspace" if is_isolated else str(work)]
        start = [sys.executable, "-ISB", "-c", _PROGRAM, command, *place]
        if is_isolated:
            start = sandbox.bubblewrap(self._mounts(hidden), chroots=bool(self._root)) + start
        programs = "" if self._root else f"{sys.prefix}/bin:"
        environment = sandbox.ENVIRONMENT | {
            "PATH": f"{programs}/usr/local/bin:/usr/bin:/bin",
            "HOME": "/tmp" if is_isolated else str(self._folder / "tmp"),
            "HIDDEN": "/hidden" if is_isolated else str(hidden),
        }
        reading, writing = os.pipe()
        with (
            open(reading, "rb", buffering=0) as pipe,
            open(writing, "wb") as other_end,
            self._started([*start, *map(str, numbers)], environment, other_end) as process,
        ):
            try:
                output, stopped_by = self._watch(process, pipe.fileno())
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
        if not output.startswith("\0") and not stopped_by:
            raise Outage(f"A workspace's sandbox did not start: {output.strip()[-300:]}")
        return output.removeprefix("\0"), process.returncode, stopped_by

    def _started(self, words: list[str], environment: dict, output: BinaryIO) -> subprocess.Popen:
        """Starts a process that writes to a pipe, and closes our copy of that end."""
        with output:
            if self._user:  # Otherwise it could not open /dev/stderr.
                os.fchown(output.fileno(), self._user, self._user)
            return subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                env=environment | _IDENTITY,
                start_new_session=True,
            )

    def _watch(self, process: subprocess.Popen, reading: int) -> tuple[str, str]:
        """Reads a process's output until it ends or breaks a limit, which is then named."""
        limits, pipe = self._limits, select.poll()
        pipe.register(reading, select.POLLIN)
        output = _Output(limits.output_bytes)
        deadline = time.monotonic() + limits.seconds
        next_check = time.monotonic() + _SECONDS_BETWEEN_DISK_CHECKS
        while (now := time.monotonic()) < deadline:
            if now > next_check and not self._is_full:
                if self._is_over_disk_limit(is_in_use=True):
                    return output.text(), "it filled the disk"
                # A large folder is measured less often, so that this takes a fifth of a core.
                took = time.monotonic() - now
                next_check = now + max(_SECONDS_BETWEEN_DISK_CHECKS, 5 * took)
            if output.total > max(_MOST_PRINTED_BYTES, limits.output_bytes):
                return output.text(), f"it printed over {output.total >> 20} MB"
            has_ended = process.poll() is not None
            chunk = os.read(reading, 1 << 16) if pipe.poll(20) else None
            if chunk:
                output.add(chunk)
            elif has_ended:
                return output.text(), ""
            elif chunk is not None:  # Its output has ended, and it is usually about to.
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.02)
        return output.text(), f"it ran for over {limits.seconds:g} s"

    def _mounts(self, hidden: Path | None) -> list[str]:
        """Returns bubblewrap's flags for all that the shell sees."""
        top = _ROOT if self._root else ""
        words = []
        tmp = ["--bind", str(self._folder / "tmp"), f"{top}/tmp"]
        if not self._root and any(path.startswith("/tmp/") for path in sandbox.python_folders()):
            # A link that a command left there would redirect the mount of Python for the next one.
            tmp = ["--perms", "1777", "--size", str(self._limits.disk_megabytes << 20)]
            tmp += ["--tmpfs", "/tmp"]
        words += ["--dir", top or "/", *tmp, *sandbox.system_mounts()]
        for entry in sorted(self._root.iterdir()) if self._root else []:
            if entry.name in _OUR_FOLDERS:
                continue
            if entry.is_symlink():  # To bind it would follow it on this machine.
                words += ["--symlink", os.readlink(entry), f"{top}/{entry.name}"]
            else:
                words += ["--ro-bind", str(entry), f"{top}/{entry.name}"]
        if not self._root:
            for name in ("passwd", "group", "hosts"):
                words += ["--ro-bind", str(self._folder / name), f"/etc/{name}"]
        if hidden:
            words += ["--ro-bind", str(hidden), f"{top}/hidden"]
        words += ["--bind", str(self._folder / "workspace"), f"{top}/workspace"]
        words += ["--proc", f"{top}/proc", "--dev", f"{top}/dev"]
        words += [
            "--perms",
            "1777",
            "--size",
            str(_SHARED_MEMORY_BYTES),
            "--tmpfs",
            f"{top}/dev/shm",
        ]
        return [*words, "--remount-ro", f"{top}/dev"]


class _Output:
    """Keeps the start and the end of what a command prints, and at most `limit` bytes of it."""

    def __init__(self, limit: int) -> None:
        self._half = limit // 2 + 1  # The first byte is the launcher's mark.
        self._kept, self.total = b"", 0

    def add(self, chunk: bytes) -> None:
        self.total += len(chunk)
        self._kept += chunk
        if len(self._kept) > 2 * self._half:
            self._kept = self._kept[: self._half] + self._kept[-self._half :]

    def text(self) -> str:
        kept = self._kept
        if lost := self.total - len(kept):
            note = f"\n[{lost} bytes of output are left out.]\n".encode()
            kept = kept[: self._half] + note + kept[self._half :]
        return kept.decode(errors="replace")


@contextmanager
def _folder_of(files: Files | None) -> Iterator[Path | None]:
    """Yields a folder of these files that any user may read, or None if there are none."""
    if not files:
        yield None
        return
    folder = folders.new_folder()
    try:
        _write(files, folder)
        folders.run_program("chmod", "-R", "a+rx", folder)
        yield folder
    finally:
        folders.remove_folder(folder)
