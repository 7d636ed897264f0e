"""Tells maths from text by the gold answers themselves, since a column's name may mislead."""

import enum
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from jaxagents.scorers.numbers import as_number

_LATEX = re.compile(
    r"\A\$[^$]*[^$\s]\$(?:.*[^\\]\$)?\.?\Z|\A\\[(\[]|[\^_\\]\{|\\(?:[dt]?frac|sqrt|binom|pi|infty|cdot"
    r"|times|pm|circ|left|begin|text|math[a-z]+|[lg]eq?|sin|cos|tan|ln|log|sum|int|alpha|beta|theta"
    r"|lambda|boxed)(?![a-zA-Z])",
    re.S,
)
_SYMBOLS = re.compile(r"(?:[-+*/^=<>()\[\]{},.%\d\s]|[a-z](?![a-z]{2}))+")
# Digits with only these between them are dates and phone numbers as often as they are sums.
_CODE = re.compile(r"[-+/.()\d\s]+")


class Look(enum.Enum):
    TEXT = enum.auto()
    PLAIN = enum.auto()
    """A number, or a formula such as 2x+1. In a set of trivia it is a year or a name."""
    MATHS = enum.auto()
    """LaTeX, or an answer that its record marks as maths."""


def look_of(answers: Sequence[str]) -> Look:
    if answers and all(_LATEX.search(answer[:1000]) for answer in answers):
        return Look.MATHS
    return Look.PLAIN if answers and all(map(_is_plain, answers)) else Look.TEXT


def _is_plain(answer: str) -> bool:
    if not _SYMBOLS.fullmatch(answer.replace("$", "")) or not re.search(r"\d", answer):
        return False
    return as_number(answer) is not None or not _CODE.fullmatch(answer)


def maths_looks(sample: Iterable[Look]) -> set[Look]:
    """Which answers are maths, in a file whose first answers look like `sample`."""
    counts = Counter(sample)
    total, formulas = counts.total(), counts[Look.PLAIN] + counts[Look.MATHS]
    if counts[Look.MATHS] >= 0.1 * total and formulas >= 0.5 * total:
        return set(Look)  # A set of maths, whose "yes" and "even" come in a box too.
    return {Look.PLAIN, Look.MATHS} if formulas >= 0.8 * total else {Look.MATHS}
