"""Tells whether two answers are the same maths, from any thread and within a deadline.

math-verify times out by a signal, which reaches only a main thread and cannot stop one long
integer operation such as 9^9^9^9. So it runs in a child process that ends itself when it is late.
"""

import atexit
import contextlib
import json
import re
import sys
import threading
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from subprocess import PIPE, Popen

from jaxagents.scorers import final_answer
from jaxagents.scorers.code import is_code, same_code
from jaxagents.scorers.final_answer import last_boxes, statements, undelimited, unstyled
from jaxagents.scorers.literals import literal_score
from jaxagents.scorers.numbers import as_number
from jaxagents.scorers.scripts import is_unspaced
from jaxagents.scorers.words import exact_match

DEADLINE_S = 5.0
_MAX_CHARS = 2000
# This matches two solutions, as sets of maths list them. 1,250 and 0,125 are each one number.
_PAIR = re.compile(r"-?\d+,(?!\d{3}$)\d+")
_WORDS = re.compile(r"[^\W\d_]{3,}[^\d\\^_=+*/<>]*|(?i:no)")


def math_equal(prediction: str, answers: Sequence[str]) -> float:
    """Returns 1 if the reply's final answer equals one of `answers`. Running out of time is 0."""
    boxes = last_boxes(prediction)[0]
    stated = [text.partition("\n")[0] for text in statements(prediction)[:1]]
    written = {_plain(prediction), _plain(", ".join(boxes or stated))} - {""}
    formula = final_answer.final_formula(prediction)

    def is_right(gold: str) -> bool:
        if is_code(gold):
            return same_code(prediction, [gold]) == 1
        plain = _plain(gold)
        # As maths a word is a product of letters, and equals its anagrams.
        if _is_words(unstyled(gold)):
            return any(literal_score(exact_match, text, [plain]) for text in written)
        return plain in written or _same(formula, gold)

    return float(any(map(is_right, answers)))


def _is_words(text: str) -> bool:
    return bool(_WORDS.fullmatch(text)) or (is_unspaced(text) and not re.search(r"[\d\\=]", text))


def _plain(text: str) -> str:
    """Returns the text without styles and spacing.

    An answer that is written like the gold is right, even if it cannot be parsed as maths.
    """
    text = unstyled(undelimited(text.strip().rstrip(".")))
    return text.casefold() if _WORDS.fullmatch(text) else re.sub(r"(?<!\d) | (?!\d)", "", text)


def _same(formula: str, gold: str) -> bool:
    """Returns whether a formula equals the gold. Two numbers are compared without math-verify."""
    if not 0 < len(formula) <= _MAX_CHARS:
        return False
    if boxes := last_boxes(gold)[0]:
        gold = ", ".join(boxes)
    elif gold.count("$") > 1 and len(formulas := final_answer.formulas(gold[:_MAX_CHARS])) == 1:
        gold = formulas[0]
    gold = undelimited(gold).removesuffix(".")
    value, gold_value = map(as_number, (formula, gold))
    if value is None or gold_value is None or _PAIR.fullmatch(gold):
        return _checker.ask(formula, gold)
    # A fraction may be given to six places. Two decimals may differ only by a float's last bits.
    if sum("frac" in text or "/" in text for text in (formula, gold)) == 1:
        return abs(value - gold_value) <= min(Fraction("5e-7"), abs(gold_value) / 10**5)
    return abs(value - gold_value) <= min(Fraction("1e-9"), abs(gold_value) / 10**14)


class _Checker:
    """Asks the child process whether two formulas are equal, and starts it again when it ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: Popen[str] | None = None

    def ask(self, prediction: str, gold: str) -> bool:
        """Returns the child's verdict, or False if it ran out of time."""
        with self._lock:
            verdict = ""
            try:
                if self._child is None or self._child.poll() is not None:
                    self._start()
                verdict = self._exchange(json.dumps([prediction, gold, DEADLINE_S]) + "\n")
            finally:
                if not verdict:
                    self.stop()  # Or the next caller might get this one's verdict.
            return verdict == "True"

    def stop(self) -> None:
        """Ends the child process, if there is one."""
        if child := self._child:
            self._child = None
            with contextlib.suppress(BrokenPipeError), child:
                child.kill()

    def _start(self) -> None:
        self.stop()
        # The child is run by its path, so that it does not import this package.
        command = [sys.executable, "-P", str(Path(__file__).with_name("maths_child.py"))]
        self._child = Popen(command, stdin=PIPE, stdout=PIPE, text=True)
        if self._exchange("") != "ready":
            # A broken grader is not a wrong answer.
            raise RuntimeError("math-verify did not start; its error is on stderr.")

    def _exchange(self, request: str) -> str:
        assert self._child and self._child.stdout
        print(request, end="", file=self._child.stdin, flush=True)
        return self._child.stdout.readline().strip()


_checker = _Checker()
atexit.register(_checker.stop)
