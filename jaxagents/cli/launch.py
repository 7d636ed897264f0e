"""Starts the command line as a program of its own."""

import os
import platform
import sys

from jaxagents.cli import main

_HUGE_PAGES = "glibc.malloc.hugetlb=1"


def launch() -> int:
    # On a CPU, XLA maps gigabytes anew for each pass, and small pages cost a tenth of a step.
    # glibc reads this setting only when a process starts.
    computes = sys.argv[1:2] in (["train"], ["eval"], ["bench"])
    if computes and platform.libc_ver()[0] == "glibc" and "GLIBC_TUNABLES" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": _HUGE_PAGES})
    return main()
