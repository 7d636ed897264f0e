"""Hides the pages of tracebacks that orbax prints for an error which we then explain.

At its first error orbax closes its event loop, and abandons the other reads or writes. Python
reports each of them when it is freed, at any later time, so the filters stay.
"""

import logging
import sys
import traceback
import warnings
from functools import cache
from types import TracebackType


@cache
def filter_noise() -> None:
    """Installs the filters, once."""
    usual = sys.unraisablehook
    sys.unraisablehook = lambda what: _is_noise(what.exc_traceback) or usual(what)
    logging.getLogger("absl").addFilter(lambda record: "/orbax/" not in record.pathname)
    logging.getLogger("asyncio").addFilter(lambda record: not _is_about_orbax(record))
    # A filter of warnings is told only the coroutine's name. This hook is told its file too.
    warn = warnings._warn_unawaited_coroutine  # type: ignore[attr-defined]
    warnings._warn_unawaited_coroutine = (  # type: ignore[attr-defined]
        lambda coroutine: "/orbax/" in coroutine.cr_code.co_filename or warn(coroutine)
    )


def _is_about_orbax(record: logging.LogRecord) -> bool:
    """Says whether asyncio reports work of orbax's. For a gather, only the traceback shows that."""
    trace = record.exc_info[2] if record.exc_info else None
    message = record.getMessage()
    # TensorStore's errors come from C++ with no traceback, but they name the format of the files.
    return "/orbax/" in message or "OCDBT database" in message or _is_noise(trace)


def _is_noise(trace: TracebackType | None) -> bool:
    codes = [frame.f_code for frame, _ in traceback.walk_tb(trace)]
    # TensorStore reports each transfer that a failure left unfinished to a loop that has closed.
    is_late = bool(codes) and codes[0].co_name == "call_soon_threadsafe"
    return is_late or any("/orbax/" in code.co_filename for code in codes)
