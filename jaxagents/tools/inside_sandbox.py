"""This is the program that starts inside the sandbox. It needs only the standard library.

Its argument holds the limits. The first line of its input holds the model's code. If that line
says `tested`, a second line holds the tests, and it prints whether each one passed.

Tests run in another process than the code, and get only plain data from it. So the code cannot
read them, fake their verdict, or hand them an object that equals everything.
"""

import ast
import builtins
import json
import marshal
import math
import os
import resource
import sys
from collections.abc import Callable
from typing import Any, BinaryIO

_SCALARS: tuple[Any, ...] = (bool, int, float, complex, str, bytes)
_HANDLE = ...  # `(_HANDLE, number)` stands for an object that stays with the code.
_SET_DUMPABLE = 4


def limit(settings: dict[str, Any]) -> None:
    """Becomes the sandbox's user, if it has one, and limits this process and its children."""
    if user := settings["user"]:
        os.setgid(user)
        os.setuid(user)
    limits = {
        resource.RLIMIT_CPU: math.ceil(settings["seconds"]) + 1,
        resource.RLIMIT_FSIZE: settings["output_bytes"],
        resource.RLIMIT_CORE: 0,
    }
    if sys.platform == "linux":
        limits[resource.RLIMIT_AS] = settings["megabytes"] << 20
    if settings["isolated"]:  # Otherwise the count would take in all of the user's processes.
        limits[resource.RLIMIT_NPROC] = settings["processes"]
    for kind, value in limits.items():
        resource.setrlimit(kind, (value, value))


def run_cell(code: str) -> None:
    """Runs code, and prints the value of its last statement if that is an expression."""
    program = ast.parse(code)
    names = {"__name__": "__main__"}
    last = program.body[-1] if program.body else None
    if isinstance(last, ast.Expr):
        program.body.pop()
    exec(compile(program, "<code>", "exec"), names)
    if isinstance(last, ast.Expr):
        value = eval(compile(ast.Expression(last.value), "<code>", "eval"), names)
        if value is not None:
            print(value)


def convert(value: Any, other: Callable[[Any], Any], handle: Callable[[int], Any]) -> Any:
    """Returns a copy of plain data. `handle` replaces each handle, and `other` any other object."""
    if value is None:
        return None
    if type(value) is tuple and len(value) == 2 and value[0] is _HANDLE:
        return handle(value[1])
    if isinstance(value, dict):
        return {convert(k, other, handle): convert(v, other, handle) for k, v in value.items()}
    for kind in (list, tuple, set, frozenset):
        if isinstance(value, kind):
            return kind(convert(item, other, handle) for item in value)
    for scalar in _SCALARS:
        if isinstance(value, scalar):
            return scalar(value)
    return other(value)


def serve(code: str, requests: BinaryIO, replies: BinaryIO) -> None:
    """Runs the model's code in this process, and then does with its objects what the tests ask."""
    objects: list[Any] = []
    names: dict[str, Any] = {"__name__": "solution"}

    def keep(value: Any) -> Any:
        """Returns a handle to an object that is no plain data. A NumPy array becomes a list."""
        if type(value).__module__ == "numpy" and not callable(value):
            return value.tolist()
        objects.append(value)
        return _HANDLE, len(objects) - 1

    def start() -> dict[str, Any]:
        exec(compile(code, "<code>", "exec"), names)
        return {name: keep(value) for name, value in names.items() if callable(value)}

    actions: dict[str, Callable[..., Any]] = {
        "start": start,
        "call": lambda function, args, kwargs: function(*args, **kwargs),
        "get": getattr,
        "set": setattr,
        "list": list,
    }
    while True:
        action, *arguments = convert(marshal.load(requests), keep, objects.__getitem__)
        try:
            reply = (True, convert(actions[action](*arguments), keep, lambda n: (_HANDLE, n)))
        except Exception as error:
            reply = (False, (type(error).__name__, str(error)))
        marshal.dump(reply, replies)
        replies.flush()


def test(job: dict[str, Any], requests: BinaryIO, replies: BinaryIO) -> None:
    """Runs the job's tests against the process of `serve`, and prints a JSON line for each."""

    class Remote:
        """Stands for an object in the code's process. It equals nothing but itself."""

        def __init__(self, number: int) -> None:
            vars(self)["_number"] = number

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return ask("call", self, args, kwargs)

        def __getattr__(self, name: str) -> Any:
            return ask("get", self, name)

        def __setattr__(self, name: str, value: Any) -> None:
            ask("set", self, name, value)

        def __iter__(self) -> Any:
            return iter(ask("list", self))

    def refer(value: Any) -> Any:
        return _HANDLE, vars(value)["_number"]

    def ask(*request: Any) -> Any:
        """Has the code's process do an action, and returns its result or raises its error."""
        marshal.dump(convert(request, refer, Remote), requests)
        requests.flush()
        succeeded, value = marshal.load(replies)
        if not succeeded:
            kind = getattr(builtins, value[0], None)
            is_error = isinstance(kind, type) and issubclass(kind, Exception)
            raise (kind if is_error else RuntimeError)(value[1])  # type: ignore[misc]
        return convert(value, lambda unknown: None, Remote)

    # A team may write tests of its own, and what they print is no verdict.
    verdicts = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    def verdict(source: str, names: dict[str, Any]) -> str:
        """Runs some source, and returns why it failed, or an empty string."""
        try:
            exec(source, names)
        except (EOFError, SystemExit):
            return "the code exited"
        except Exception as error:
            return f"{type(error).__name__}: {error}"[:200].removesuffix(": ")
        return ""

    names: dict[str, Any] = {"_start": lambda: bind(ask("start"))}

    def bind(from_code: dict[str, Any]) -> None:
        # The code must not replace what the tests compare with, such as `abs` or a helper.
        reserved = {*names, *vars(builtins), *sys.stdlib_module_names} - set(job["entries"])
        names.update({name: value for name, value in from_code.items() if name not in reserved})

    broken = verdict(job["helpers"], names) or verdict("_start()", names)
    broken = broken or verdict(job["setup"], names)
    for source in job["tests"]:
        print(json.dumps(broken or verdict(source, names)), file=verdicts, flush=True)


def main() -> None:
    """Runs the job on standard input. For tests, it forks a process for the model's code."""
    limit(json.loads(sys.argv[1]))
    # It is unbuffered, so that no test is in memory when the code's process is forked.
    job = json.loads(os.fdopen(0, "rb", buffering=0, closefd=False).readline())
    if not job.get("tested"):
        run_cell(job["code"])
        return
    if sys.platform == "linux":  # Keeps the code out of this process's memory and files.
        import ctypes

        ctypes.CDLL(None).prctl(_SET_DUMPABLE, 0)
    request_out, request_in = os.pipe()
    reply_out, reply_in = os.pipe()
    if os.fork() == 0:
        try:
            nowhere = os.open(os.devnull, os.O_RDWR)
            for number in range(3):
                os.dup2(nowhere, number)
            os.close(request_in)
            serve(job["code"], os.fdopen(request_out, "rb"), os.fdopen(reply_in, "wb"))
        finally:
            os._exit(0)
    os.close(reply_in)
    test(json.load(sys.stdin), os.fdopen(request_in, "wb"), os.fdopen(reply_out, "rb"))


if __name__ == "__main__":
    main()
