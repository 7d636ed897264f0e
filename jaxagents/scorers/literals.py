"""Keeps a word metric from misjudging numbers, symbols, code and other scripts.

SQuAD's normal form drops all punctuation, so it takes 8 for -8, 25 for 2.5 and C# for C++. Here
the marks that carry meaning are spelled as letters first. That form also knows only ASCII's
punctuation and words with spaces between them, so other scripts are brought into that shape. Any
other text scores as it does officially.
"""

import itertools
import re
from collections.abc import Callable, Sequence

from jaxagents.scorers.code import is_code, same_code
from jaxagents.scorers.numbers import COMMA_NUMBER, POINT_NUMBER, as_number, with_decimal_points
from jaxagents.scorers.scripts import is_unspaced, spaced, with_ascii_marks
from jaxagents.scorers.words import normalize

_DIGITS = re.compile(r"(?:(?<![\w.])\.)?\d+(?:[-.,:/]\d+)*")
_MARKS = {
    r"(?<![^\s(\[*$=])-(?=\$?\.?\d)": "minus",
    r"(?:(?<=\b[A-Z])|(?<=\b[A-Z]{2}))-(?![^\s.])": "minus",
    r"(?<=\w)\+\+": "plusplus",
    r"(?<=\w)\+": "plus",
    r"(?<=[A-Za-z])#": "sharp",
    r"<= ?(?=[-\w])": " atmost",
    r">= ?(?=[-\w])": " atleast",
    r"(?:!=|<>) ?(?=[-\w'\"])": " unequal",
    r"< ?(?=-?\d)|(?<=\w )< ": " under",
    r"> ?(?=-?\d)|(?<=\w )> ": " above",
    r"(?<=\w )\+ ": "plus",
    r"(?<=\w )\* ": "times",
    r"(?<=\w)\^(?=\w)": "power",
}


def literal_score(
    metric: Callable[[str, Sequence[str]], float], prediction: str, answers: Sequence[str]
) -> float:
    """Returns the best score over `answers`, by a word metric where that can judge the answer.

    Two numbers are compared by value, and code by `same_code`.
    """
    words = _words(prediction)
    number = as_number(_bare(with_ascii_marks(prediction)))

    def against(answer: str) -> float:
        if number is not None and (gold := as_number(answer)) is not None:
            return float(number == gold)
        if is_code(answer):
            return same_code(prediction, [answer])
        if not (gold_words := _words(answer)):  # Nothing is left of "A" or "%".
            return float(_bare(prediction).casefold() == _bare(answer).casefold())
        return metric(words, [gold_words])

    return max(map(against, answers), default=0.0)


def _bare(text: str) -> str:
    """Strips the bold, quotes and full stop around an answer, unless they are all of it."""
    return text.strip().lstrip("*\"'").rstrip("*\"'.") or text.strip()


def _words(text: str) -> str:
    """Returns the text's words in normal form.

    In a script with no spaces, each character is a word. So is each pair of neighbours, since the
    same characters in another order mean something else.
    """
    text = with_ascii_marks(text)
    for mark, name in _MARKS.items():
        text = re.sub(mark, name, text)
    units = spaced(normalize(_DIGITS.sub(_spelled_number, text))).split()
    words = units[:1]
    for left, right in itertools.pairwise(units):
        words += [left + right, right] if is_unspaced(left + right) else [right]
    return " ".join(words)


def _spelled_number(number: re.Match[str]) -> str:
    """Spells the marks between digits as letters, so that 2.50 is "2point5" and 1/2 "1over2"."""
    digits = number[0]
    if re.fullmatch(COMMA_NUMBER, digits) and not re.fullmatch(POINT_NUMBER, digits):
        digits = with_decimal_points(digits, grouped_integers=False)
    digits = re.sub(r",(?=\d{3}(?!\d))", "", digits)
    if decimal := re.fullmatch(r"(\d*)\.(\d+)", digits):
        fraction = decimal[2].rstrip("0")
        return (decimal[1] or "0") + (f"point{fraction}" if fraction else "")
    return re.sub(r"\D", "over" if re.fullmatch(r"\d+/\d+", digits) else "then", digits)
