"""Whether two answers are the same maths, from any thread and within a deadline.

math-verify times out by a signal, which reaches only a main thread and cannot stop one long
integer operation such as 9^9^9^9. So it runs in a child process that ends itself when it is late.
"""

import atexit
import contextlib
import json
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

DEADLINE_S = 5.0
_NUMBER = re.compile(r"-?(\d{1,3}(,\d{3}){1,9}|\d{1,30})(\.\d{1,5})?")


def math_equal(prediction: str, answers: Sequence[str]) -> float:
    """1 if the prediction's final answer equals one of `answers`. Running out of time is 0."""
    texts = [text.strip() for text in (prediction, *answers)]
    if not texts[0] or not answers:
        return 0.0
    if all(map(_NUMBER.fullmatch, texts)):
        predicted, *gold = (Fraction(text.replace(",", "")) for text in texts)
        return float(predicted in gold)
    return float(_checker.ask(texts[0], texts[1:]))


class _Checker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[str] | None = None

    def ask(self, prediction: str, answers: Sequence[str]) -> bool:
        with self._lock:
            try:
                if self._child is None or self._child.poll() is not None:
                    self._start()
                reply = self._exchange(json.dumps([prediction, answers, DEADLINE_S]) + "\n")
            except BaseException:
                self.stop()  # Or the next caller would get this one's reply.
                raise
            if not reply:
                self.stop()
            return reply == "True"

    def _start(self) -> None:
        self.stop()
        # Run by path, so that the child does not import this package.
        command = [sys.executable, "-P", str(Path(__file__).with_name("maths_child.py"))]
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        if self._exchange("") != "ready":
            # A broken grader is not a wrong answer.
            raise RuntimeError("math-verify did not start; its error is on stderr.")

    def _exchange(self, request: str) -> str:
        assert self._child and self._child.stdin and self._child.stdout
        self._child.stdin.write(request)
        self._child.stdin.flush()
        return self._child.stdout.readline().strip()

    def stop(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(BrokenPipeError), child:
                child.kill()


_checker = _Checker()
atexit.register(_checker.stop)
