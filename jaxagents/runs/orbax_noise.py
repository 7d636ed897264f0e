"""Orbax prints pages of tracebacks for an error that it then raises, and that we explain.

Some come from its threads and abandoned coroutines, at any later time, so the filters stay.
"""

import logging
import sys
import traceback
from functools import cache
from types import TracebackType
from typing import Any


@cache
def filter_noise() -> None:
    usual, unraisable = sys.excepthook, sys.unraisablehook

    def on_error(kind: Any, error: BaseException, trace: TracebackType | None) -> None:
        # TensorStore reports each write that it had begun to a loop that has closed.
        if not (trace and trace.tb_frame.f_code.co_name == "call_soon_threadsafe"):
            usual(kind, error, trace)

    sys.excepthook = on_error
    sys.unraisablehook = lambda what: _in_orbax(what.exc_traceback) or unraisable(what)
    logging.getLogger("absl").addFilter(lambda record: "/orbax/" not in record.pathname)
    logging.getLogger("asyncio").addFilter(lambda record: "/orbax/" not in record.getMessage())


def _in_orbax(trace: TracebackType | None) -> bool:
    return any("/orbax/" in frame.f_code.co_filename for frame, _ in traceback.walk_tb(trace))
