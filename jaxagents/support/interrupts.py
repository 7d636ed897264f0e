"""Lets a step finish and be saved before Ctrl-C or SIGTERM takes effect."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def noting_interrupts(received: list[int]) -> Iterator[None]:
    """Holds back the first SIGINT or SIGTERM inside the block, and adds its number to `received`.

    The caller raises it again when it is ready. A second signal takes effect at once.
    """
    # Only the main thread may handle signals.
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    old_handlers = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers}

    def restore() -> None:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)

    def note(number: int, frame: Any) -> None:
        received.append(number)
        restore()
        with suppress(OSError):  # Ctrl-C may also have ended a `tee`.
            os.write(2, b"\nStopping after this step. Interrupt again to stop now.\n")

    for number, handler in old_handlers.items():
        if handler != signal.SIG_IGN:
            signal.signal(number, note)
    try:
        yield
    finally:
        restore()
