"""Tunes glibc's allocator, from which XLA takes a CPU's arrays. It imports no JAX."""

import ctypes
import os
import platform
import sys

# On a CPU, XLA maps gigabytes anew for each pass, and faulting them in small pages is slow. The
# thresholds are fixed because glibc would raise them, and then keep a freed KV pool.
_MALLOC = {"hugetlb": 1, "mmap_threshold": 8 << 20, "trim_threshold": 64 << 20}


def restart_with_tuned_allocator() -> None:
    """Restarts this process with our settings, as glibc reads them only when a process starts."""
    if _is_glibc() and "GLIBC_TUNABLES" not in os.environ:
        settings = ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": settings})


def return_freed_memory() -> None:
    """Gives freed memory back to the system.

    glibc would keep small freed blocks, such as a layer's weights, which large arrays cannot use.
    """
    if _is_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
