"""The process that `maths.py` starts: a JSON request in and a verdict out, a line each."""

import json
import logging
import re
import signal
import sys
from typing import Any

_MARKED = re.compile(r"\\boxed|\\fbox|\\[(\[]|(?<!\\)\$[^$]+\$")
_PROSE = re.compile(r"(?<![\\{a-zA-Z])(?!sqrt|sin|cos|tan|log|exp)[a-zA-Z]{3,}")


def _parse(text: str, *, may_be_prose: bool) -> Any:
    from math_verify import parse

    # Unmarked, a bare formula such as 2\sqrt{3} would be read as its first number.
    if not _MARKED.search(text) and not (may_be_prose and _PROSE.search(text)):
        text = "\\boxed{" + text.removesuffix(".") + "}"
    return parse(text, parsing_timeout=None)


def _equal(prediction: str, answers: list[str]) -> bool:
    from math_verify import verify

    predicted = _parse(prediction, may_be_prose=True)
    return any(
        verify(_parse(answer, may_be_prose=False), predicted, timeout_seconds=None)
        for answer in answers
    )


def main() -> None:
    logging.disable(logging.WARNING)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The default action ends the process at once, wherever it is stuck.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    _equal("x + 1/2", ["\\frac{1}{2} + x"])  # Imports and warms up, outside any deadline.
    print("ready", flush=True)
    for line in sys.stdin:
        prediction, answers, deadline = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, deadline)
        verdict = _equal(prediction, answers)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(verdict, flush=True)


if __name__ == "__main__":
    main()
