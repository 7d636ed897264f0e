"""Runs a model's Python under bubblewrap: no network, no home folder, and limits on all else."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import IO, NamedTuple

from jaxagents.support.threads import queueing
from jaxagents.types.errors import UserError

UNISOLATED = "JAXAGENTS_RUN_CODE_UNISOLATED"
"""Set to 1, this variable lets code run with the user's own rights where bubblewrap cannot work."""

_PROGRAM = Path(__file__).with_name("inside_sandbox.py").read_text()
_SYSTEM = ("/usr", "/bin", "/lib", "/lib32", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_PYTHON_PARTS = ("bin", "lib", "lib64", "pyvenv.cfg")
_SCRATCH_BYTES = 64 << 20
_USERS = range(61_000, 65_093)  # A prime number of them, below the ids that containers lack.
ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",  # A replay must print a set in the same order.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}

_FREE_SLOTS: SimpleQueue[int] = SimpleQueue()
_CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
for _number in range(min(_CORES or 1, 64)):
    _FREE_SLOTS.put(_number)


@dataclass(frozen=True)
class Limits:
    """Holds the most that one program may use in the sandbox."""

    seconds: float = 10.0
    megabytes: int = 1024
    """The address space of each process."""
    processes: int = 16
    output_bytes: int = 1 << 20
    """The most that it may print, which is also the largest file that it may write."""


class Ran(NamedTuple):
    """Holds what a program printed, and how it ended."""

    output: str
    failure: str
    """One line that says why it did not end well. It is empty if it did."""


def run_python(code: str, limits: Limits) -> Ran:
    """Runs a program in the sandbox. Like a notebook, it prints a last expression's value."""
    return _run([{"code": code}], limits, isolated=require_isolation())


def run_tests(
    code: str,
    tests: Sequence[str],
    limits: Limits,
    *,
    setup: str = "",
    helpers: str = "",
    entries: Sequence[str] = (),
) -> list[str]:
    """Runs tests on a model's code, and returns why each failed, or empty text if it passed.

    Args:
        code: The model's program.
        tests: Programs that raise on a failure. They may call what the code defines.
        limits: What they may use. The time is for all the tests together.
        setup: Runs before the tests, and may also use the code.
        helpers: Defines names for the tests that the code cannot replace.
        entries: Names that come from the code even if a helper or a built-in has them.
    """
    used = set(re.findall(r"\b(\w+)\.", "\n".join([setup, *tests])))
    # MBPP's tests count on the modules that its solutions import.
    imports = "".join(f"import {name}\n" for name in sorted(used & sys.stdlib_module_names))
    job = {"tests": tests, "setup": setup, "helpers": imports + helpers, "entries": entries}
    ran = _run([{"code": code, "tested": True}, job], limits, isolated=require_isolation())
    verdicts = []
    with suppress(ValueError):  # The last line may be cut short.
        for line in ran.output.splitlines()[: len(tests)]:
            verdicts.append(str(json.loads(line)))
    return verdicts + [ran.failure or "the tests did not finish"] * (len(tests) - len(verdicts))


def require_isolation() -> bool:
    """Returns whether code is isolated. If it cannot be, it raises unless `UNISOLATED` is set."""
    if (problem := isolation_problem()) and os.environ.get(UNISOLATED) != "1":
        raise UserError(
            f"A model's code cannot be isolated here: {problem}. Install bubblewrap and allow it "
            f"namespaces, or set {UNISOLATED}=1 to let that code reach your files and network."
        )
    return not problem


@cache
def isolation_problem() -> str:
    """Returns why bubblewrap does not work here, or an empty string if it does."""
    if not shutil.which("bwrap"):
        return "bwrap is not installed"
    return _run([{"code": "pass"}], Limits(seconds=60), isolated=True).failure


@contextmanager
def free_core() -> Iterator[int]:
    """Waits for a free core and yields its number, so that others make no program time out."""
    with queueing():
        slot = _FREE_SLOTS.get()
    try:
        yield slot
    finally:
        _FREE_SLOTS.put(slot)


def user_of(slot: int) -> int:
    """Returns the user id for the sandbox of a slot, or of a workspace with a higher number.

    The process limit is per user, so another trainer's sandboxes should not share ours.
    """
    return _USERS[(os.getpid() * (os.cpu_count() or 1) + slot) % len(_USERS)]


def _run(lines: Sequence[dict], limits: Limits, isolated: bool) -> Ran:
    """Runs `inside_sandbox.py` with `lines` as its input, under bubblewrap if `isolated`."""
    with (
        free_core() as slot,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile() as job,
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as errors,
    ):
        # The kernel limits no process of root's, so root's sandboxes each become another user.
        user = user_of(slot) if isolated and os.geteuid() == 0 else None
        settings = asdict(limits) | {"user": user, "isolated": isolated}
        job.write("".join(json.dumps(line) + "\n" for line in lines).encode())
        job.seek(0)
        command = [sys.executable, "-s", "-P", "-B", "-c", _PROGRAM, json.dumps(settings)]
        with subprocess.Popen(
            bubblewrap(_mounts()) + command if isolated else command,
            stdin=job,
            stdout=output,
            stderr=errors,
            cwd=scratch,
            env=ENVIRONMENT | {"HOME": "/tmp" if isolated else scratch},
            start_new_session=True,
        ) as process:
            in_time = _wait(process, limits.seconds)
        text = _read(output, limits.output_bytes)
        if not in_time:
            return Ran(text, f"the code ran for over {limits.seconds:g} s")
        if os.fstat(output.fileno()).st_size >= limits.output_bytes:
            return Ran(text, f"the code printed over {limits.output_bytes} bytes")
        if process.returncode:
            last = _read(errors, limits.output_bytes).strip().rpartition("\n")[2]
            return Ran(text, last[:200] or f"the code ended with status {process.returncode}")
        return Ran(text, "")


def _wait(process: subprocess.Popen, seconds: float) -> bool:
    """Waits for a process, and returns whether it ended in time. Its group is then killed."""

    def kill() -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)

    # `wait` with a timeout polls, which would add up to 50 ms to every program.
    timer = threading.Timer(seconds, kill)
    timer.daemon = True
    start = time.monotonic()
    timer.start()
    process.wait()
    in_time = time.monotonic() - start < seconds
    timer.cancel()
    kill()
    return in_time


def _read(file: IO[bytes], limit: int) -> str:
    file.seek(0)
    return file.read(limit).decode(errors="replace")


def bubblewrap(mounts: Sequence[str], chroots: bool = False) -> list[str]:
    """Returns the words that go before a command, to run it with only `mounts` in sight.

    Under root, the command keeps the right to become another user, and must do so at once.
    """
    rights = ["--unshare-all"]
    if os.geteuid() == 0:
        rights = [f"--unshare-{kind}" for kind in ("ipc", "pid", "net", "uts")]
        rights += ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    if chroots:
        rights += ["--cap-add", "CAP_SYS_CHROOT"]
    program = shutil.which("bwrap") or "bwrap"
    return [program, "--die-with-parent", *rights, *mounts, "--remount-ro", "/", "--"]


def _mounts() -> list[str]:
    return [
        *("--perms", "1777", "--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp", *system_mounts()),
        *("--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev", "--chdir", "/tmp"),
    ]


def python_folders() -> list[str]:
    """Returns the folders of this Python, which a sandbox may read."""
    prefixes = {sys.prefix, sys.base_prefix, str(Path(sys.base_prefix).resolve())}
    # A Python that is installed straight into the home folder must not bring all of it along.
    return [f"{prefix}/{part}" for prefix in sorted(prefixes) for part in _PYTHON_PARTS]


@cache
def system_mounts() -> tuple[str, ...]:
    """Returns bubblewrap's flags that show the system's programs and this Python, read-only."""
    return tuple(word for path in (*_SYSTEM, *python_folders()) for word in _read_only_mount(path))


def _read_only_mount(path: str) -> list[str]:
    """Returns the flags that mount a path read-only, under folders that any user may enter."""
    if not Path(path).exists():
        return []
    above = [str(folder) for folder in reversed(Path(path).parents[:-1])]
    return [*(word for folder in above for word in ("--dir", folder)), "--ro-bind", path, path]
