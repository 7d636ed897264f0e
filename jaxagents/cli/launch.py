"""Starts the command line as a program of its own."""

import os
import platform
import sys

from jaxagents.cli import main

# On a CPU, XLA maps gigabytes anew for each pass, and faulting them in small pages is slow. The
# thresholds are fixed because glibc would raise them, and then keep a freed KV pool.
_MALLOC = {"hugetlb": 1, "mmap_threshold": 8 << 20, "trim_threshold": 64 << 20}


def launch() -> int:
    """glibc reads its settings only when a process starts, so this may start it again."""
    computes = sys.argv[1:2] in (["train"], ["eval"], ["bench"])
    if computes and platform.libc_ver()[0] == "glibc" and "GLIBC_TUNABLES" not in os.environ:
        settings = ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": settings})
    return main()
