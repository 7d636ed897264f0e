"""Keeps a word metric from confusing numbers and symbols.

SQuAD's normal form drops all punctuation, so it takes 8 for -8, 25 for 2.5 and C# for C++. Here
the marks that carry meaning are spelled as letters first. It also knows only ASCII's
punctuation, and only words with spaces between them. Other text scores as it does officially.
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
    bare, words = _bare(prediction), _words(prediction)
    number = as_number(_bare(with_ascii_marks(prediction)))

    def against(answer: str) -> float:
        if number is not None and (gold := as_number(answer)) is not None:
            return float(number == gold)
        if is_code(answer):
            return same_code(prediction, [answer])
        if not (wanted := _words(answer)):  # Such as "A" or "%".
            return float(bare.casefold() == _bare(answer).casefold())
        return metric(words, [wanted])

    return max(map(against, answers), default=0.0)


def _bare(text: str) -> str:
    """Without the bold, quotes and full stop around an answer, unless they are all of it."""
    return text.strip().lstrip("*\"'").rstrip("*\"'.") or text.strip()


def _words(text: str) -> str:
    """Returns the text's words in normal form.

    In a script with no spaces, each character is a word. So is each pair of neighbours, since the
    same characters in another order mean something else.
    """
    text = normalize(_spelled(with_ascii_marks(text)))
    if not is_unspaced(text):
        return text
    units = spaced(text).split()
    words = units[:1]
    for left, right in itertools.pairwise(units):
        words += [left + right, right] if is_unspaced(left + right) else [right]
    return " ".join(words)


def _spelled(text: str) -> str:
    for mark, name in _MARKS.items():
        text = re.sub(mark, name, text)
    return _DIGITS.sub(lambda found: _spelled_digits(found[0]), text)


def _spelled_digits(digits: str) -> str:
    if "," in digits and not re.fullmatch(POINT_NUMBER, digits):
        digits = with_decimal_points(digits) if re.fullmatch(COMMA_NUMBER, digits) else digits
    digits = re.sub(r",(?=\d{3}(?!\d))", "", digits)
    if decimal := re.fullmatch(r"(\d*)\.(\d+)", digits):
        fraction = decimal[2].rstrip("0")
        return (decimal[1] or "0") + (f"point{fraction}" if fraction else "")
    return re.sub(r"\D", "over" if re.fullmatch(r"\d+/\d+", digits) else "then", digits)
