"""Keeps Python's garbage collector from slowing the host loop, and from breaking a parse."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# By default it walks a step's live episodes again and again, which is a quarter of a demo's time.
_THRESHOLDS = (100_000, 2, 5)
_parsing = threading.RLock()


@contextmanager
def rare_collections() -> Iterator[None]:
    """Makes garbage collections rare, and spares them all older objects, inside the block."""
    thresholds_before = gc.get_threshold()
    gc.freeze()  # Or each full collection would walk every object of the imported libraries.
    gc.set_threshold(*_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds_before)
        gc.unfreeze()


@contextmanager
def safe_parsing() -> Iterator[None]:
    """Holds off garbage collections inside a block that parses Python source.

    A collection can start a second parse: asyncio logs the traceback of a task that it frees, and
    printing a traceback parses its lines. In Python 3.11.7, the first parse then raises a
    `SystemError` about its recursion depth.
    """
    with _parsing:  # The collector has one switch for all threads.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()
