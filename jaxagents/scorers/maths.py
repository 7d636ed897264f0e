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

from jaxagents.scorers.code import is_code, same_code
from jaxagents.scorers.final_answer import last_boxes, statements, unstyled
from jaxagents.scorers.formulas import final_formula, formulas, undelimited
from jaxagents.scorers.literals import literal_score
from jaxagents.scorers.numbers import as_number
from jaxagents.scorers.scripts import is_unspaced
from jaxagents.scorers.words import exact_match

DEADLINE_S = 5.0
_MAX_CHARS = 2000
# Two solutions, as sets of maths list them. 1,250 and 0,125 are each one number.
_PAIR = re.compile(r"-?\d+,(?!\d{3}$)\d+")
_WORDS = re.compile(r"[^\W\d_]{3,}[^\d\\^_=+*/<>]*|(?i:no)")


def math_equal(prediction: str, answers: Sequence[str]) -> float:
    """1 if the prediction's final answer equals one of `answers`. Running out of time is 0."""
    if not prediction.strip():
        return 0.0
    boxes = last_boxes(prediction)[0]
    stated = [text.partition("\n")[0] for text in statements(prediction)[:1]]
    written = {_plain(prediction), _plain(", ".join(boxes or stated))} - {""}
    formula = final_formula(prediction)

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
    """What is written the same is right, even if it is words, or maths that cannot be parsed."""
    text = unstyled(undelimited(text.strip().rstrip(".")))
    return text.casefold() if _WORDS.fullmatch(text) else re.sub(r"(?<!\d) | (?!\d)", "", text)


def _same(formula: str, gold: str) -> bool:
    if not 0 < len(formula) <= _MAX_CHARS:
        return False
    if boxes := last_boxes(gold)[0]:
        gold = ", ".join(boxes)
    elif gold.count("$") > 1 and len(found := formulas(gold[:_MAX_CHARS])) == 1:
        gold = found[0]
    gold = undelimited(gold).removesuffix(".")
    ours, theirs = as_number(formula), as_number(gold)
    if ours is None or theirs is None or _PAIR.fullmatch(gold):
        return _checker.ask(formula, gold)
    # A fraction may be given to six places. Two decimals may differ only by a float's last bits.
    rounded = len({"frac" in text or "/" in text for text in (formula, gold)}) == 2
    most, share = (Fraction("5e-7"), 10**5) if rounded else (Fraction("1e-9"), 10**14)
    return abs(ours - theirs) <= min(most, abs(theirs) / share)


class _Checker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[str] | None = None

    def ask(self, prediction: str, gold: str) -> bool:
        with self._lock:
            try:
                if self._child is None or self._child.poll() is not None:
                    self._start()
                reply = self._exchange(json.dumps([prediction, gold, DEADLINE_S]) + "\n")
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
