"""Keeps Python's garbage collector from slowing the host loop."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# By default it walks a step's live episodes again and again, which is a quarter of a demo's time.
_THRESHOLDS = (100_000, 2, 5)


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
