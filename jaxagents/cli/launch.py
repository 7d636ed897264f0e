"""Starts the command line as a program of its own."""

import sys

from jaxagents.backends.cpu.allocator import restart_with_tuned_allocator
from jaxagents.cli import main


def launch() -> int:
    """Runs the command line, first restarting with a tuned allocator where that helps."""
    if sys.argv[1:2] in (["train"], ["eval"], ["bench"], ["check"]):
        restart_with_tuned_allocator()
    return main()
