"""Keeps a word metric from confusing numbers and symbols.

SQuAD's normal form drops all punctuation, so it takes 8 for -8, 25 for 2.5 and C# for C++. Here
the marks that carry meaning are spelled as letters first. Other text scores as it does officially.
"""

import re
from collections.abc import Callable, Sequence

from jaxagents.scorers.numbers import as_number
from jaxagents.scorers.words import normalize

_DIGITS = re.compile(r"(?:(?<![\w.])\.)?\d+(?:[-.,:/]\d+)*")
_MARKS = {
    r"(?<![^\s(\[*$=])[-\u2212](?=\$?\.?\d)": "minus",
    r"(?:(?<=\b[A-Z])|(?<=\b[A-Z]{2}))[-\u2212](?![^\s.])": "minus",
    r"(?<=\w)\+\+": "plusplus",
    r"(?<=\w)\+": "plus",
    r"(?<=[A-Za-z])#": "sharp",
    r"<= ?(?=-?\d)": "atmost",
    r">= ?(?=-?\d)": "atleast",
    r"< ?(?=-?\d)": "under",
    r"> ?(?=-?\d)": "above",
    r"(?<=\w)\^(?=\w)": "power",
}


def literal_score(
    metric: Callable[[str, Sequence[str]], float], prediction: str, answers: Sequence[str]
) -> float:
    bare, spelled = _bare(prediction), _spelled(prediction)
    number = as_number(bare)

    def against(answer: str) -> float:
        if number is not None and (gold := as_number(answer)) is not None:
            return float(number == gold)
        if not normalize(wanted := _spelled(answer)):  # Such as "A" or "%".
            return float(bare.casefold() == _bare(answer).casefold())
        return metric(spelled, [wanted])

    return max(map(against, answers), default=0.0)


def _bare(text: str) -> str:
    """Without the bold, quotes and full stop around an answer, unless they are all of it."""
    return text.strip().lstrip("*\"'").rstrip("*\"'.") or text.strip()


def _spelled(text: str) -> str:
    for mark, name in _MARKS.items():
        text = re.sub(mark, name, text)
    return _DIGITS.sub(lambda found: _spelled_digits(found[0]), text)


def _spelled_digits(digits: str) -> str:
    digits = re.sub(r",(?=\d{3}(?!\d))", "", digits)
    if decimal := re.fullmatch(r"(\d*)[.,](\d+)", digits):
        fraction = decimal[2].rstrip("0")
        return (decimal[1] or "0") + (f"point{fraction}" if fraction else "")
    return re.sub(r"\D", "over" if re.fullmatch(r"\d+/\d+", digits) else "then", digits)
