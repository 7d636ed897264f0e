"""Implements `check`, which tests this machine with no network or model.

Each stage runs in a process of its own. It then has the whole device, and a kernel that crashes
fails one stage and not the command. This process therefore never imports JAX.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import closing, nullcontext
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from jaxagents.cli.check.summary import Result, bug_report, one_line, outcome
from jaxagents.types.errors import UserError


def register(commands: argparse._SubParsersAction) -> None:
    """Adds the command to the parser."""
    summary = "Test this machine's kernels, training steps and resume, with no network."
    parser = commands.add_parser("check", help=summary, description=summary)
    parser.add_argument("--distributed", action="store_true", help="this is one of several hosts")
    parser.add_argument(
        "--workdir",
        metavar="DIR",
        help="where to put a small run for a moment; hosts must share it",
    )
    parser.set_defaults(run=_check)


def _check(args: argparse.Namespace) -> None:
    from jaxagents.support.progress import printable, say

    if args.distributed and not args.workdir:
        raise UserError("--distributed needs a --workdir that all hosts share.")
    start = time.monotonic()
    results: list[Result] = []
    with nullcontext(args.workdir) if args.workdir else tempfile.TemporaryDirectory() as workdir:
        for result in _results(workdir, args.distributed):
            if "error" in result:
                result["error"] = printable(result["error"])
            results.append(result | {"at_s": round(time.monotonic() - start)})
            print(json.dumps(results[-1]), flush=True)
            say(one_line(results[-1]))
    say(bug_report(results))
    if failed := [result["check"] for result in results if not result["passed"]]:
        raise UserError(f"These checks failed: {', '.join(failed)}.")


def _results(workdir: str, distributed: bool) -> Iterator[Result]:
    """Runs the stages in turn, and yields each result as it comes."""
    folder = None
    for result in _stage("machine", "check_machine", distributed, workdir):
        folder = result.pop("run_folder", folder)
        yield result
    yield from _stage("kernels", "check_kernels", distributed)
    yield from _stage("steps", "check_steps", distributed)
    if not folder:
        yield outcome("resume", "There is no folder to train in.")
        return
    # The first process is killed on purpose, so only what it sent before that counts.
    before, *_ = _stage("resume", "train_until_killed", distributed, folder)
    if "error" in before:
        yield before
        return
    yield from _stage("resume", "check_resume", distributed, folder, before["steps"])


def _stage(module: str, function: str, distributed: bool, *arguments: Any) -> Iterator[Result]:
    """Yields what a function of this package reports from a new process, and its death too."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    stage = (sender, module, function, distributed, arguments)
    process = context.Process(target=_run_stage, args=stage)
    process.start()
    sender.close()
    try:
        with closing(receiver):
            while True:
                yield receiver.recv()
    except EOFError:
        process.join()
    finally:
        process.kill()
    if process.exitcode:
        yield outcome(module, f"It ended with {process.exitcode}.")


def _run_stage(
    sender: Connection, module: str, function: str, distributed: bool, arguments: tuple
) -> None:
    from jaxagents.distributed import hosts

    # Libraries of collectives write to standard output, which is kept for the command's JSON.
    os.dup2(2, 1)
    try:
        if distributed:
            hosts.connect()
        getattr(import_module(f"{__name__}.{module}"), function)(sender.send, *arguments)
    except Exception as error:
        if not isinstance(error, UserError):
            traceback.print_exc()
        sender.send(outcome(module, f"{type(error).__name__}: {error}"))
        if distributed:
            hosts.announce_failure(str(error))
