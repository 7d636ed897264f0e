"""Hides the pages of tracebacks that orbax prints for an error which we then explain.

Some come from its threads and abandoned coroutines, at any later time, so the filters stay.
"""

import logging
import sys
import traceback
from functools import cache
from types import TracebackType


@cache
def filter_noise() -> None:
    """Installs the filters, once."""
    usual = sys.unraisablehook
    sys.unraisablehook = lambda what: _is_noise(what.exc_traceback) or usual(what)
    logging.getLogger("absl").addFilter(lambda record: "/orbax/" not in record.pathname)
    logging.getLogger("asyncio").addFilter(lambda record: not _is_about_orbax(record))


def _is_about_orbax(record: logging.LogRecord) -> bool:
    """Says whether asyncio reports work of orbax's. For a gather, only the traceback shows that."""
    trace = record.exc_info[2] if record.exc_info else None
    return "/orbax/" in record.getMessage() or _is_noise(trace)


def _is_noise(trace: TracebackType | None) -> bool:
    codes = [frame.f_code for frame, _ in traceback.walk_tb(trace)]
    # TensorStore reports each transfer that a failure left unfinished to a loop that has closed.
    is_late = bool(codes) and codes[0].co_name == "call_soon_threadsafe"
    return is_late or any("/orbax/" in code.co_filename for code in codes)
