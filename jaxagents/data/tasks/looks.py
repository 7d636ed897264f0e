"""Tells maths, code and text apart by the gold answers, since a column's name may mislead."""

import enum
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from jaxagents.scorers.code import is_code
from jaxagents.scorers.numbers import as_number

_LATEX = re.compile(
    r"\A\$[^$]*[^$\s]\$(?:.*[^\\]\$)?\.?\Z|\A\\[(\[]|[\^_\\]\{|\\(?:[dt]?frac|sqrt|binom|pi|infty|cdot"
    r"|times|pm|circ|left|begin|text|math[a-z]+|[lg]eq?|sin|cos|tan|ln|log|sum|int|alpha|beta|theta"
    r"|lambda|boxed)(?![a-zA-Z])",
    re.S,
)
_SYMBOLS = re.compile(r"(?:[-+*/^=<>()\[\]{},.%\d\s]|[a-z](?![a-z]{2}))+")
# Digits with only these between them are dates and phone numbers as often as they are sums.
_DATE_OR_PHONE = re.compile(r"[-+/.()\d\s]+")


class Look(enum.Enum):
    """A Look is what a row's gold seems to be, before the other rows are seen."""

    TEXT = enum.auto()
    PLAIN = enum.auto()
    """It is a number, or a formula such as 2x+1. In a set of trivia it is a year or a name."""
    MATHS = enum.auto()
    """It is LaTeX, or an answer that its record marks as maths."""
    CODE = enum.auto()
    """It is code, a query or a tool call."""


def look_of(answers: Sequence[str]) -> Look:
    """Returns the look that all of a row's answers have, or else `Look.TEXT`."""
    if not answers:
        return Look.TEXT
    if all(map(is_code, answers)):
        return Look.CODE
    if is_latex(answers):
        return Look.MATHS
    return Look.PLAIN if all(map(_is_plain, answers)) else Look.TEXT


def is_latex(answers: Sequence[str]) -> bool:
    """Returns whether every answer has LaTeX in it."""
    return all(_LATEX.search(answer[:1000]) for answer in answers)


def _is_plain(answer: str) -> bool:
    """Returns whether an answer is a number or a formula that has no LaTeX."""
    if not _SYMBOLS.fullmatch(answer.replace("$", "")) or not re.search(r"\d", answer):
        return False
    return as_number(answer) is not None or not _DATE_OR_PHONE.fullmatch(answer)


def scorers_by_look(sample: Iterable[Look]) -> dict[Look, str]:
    """Returns the scorer for each look, among rows whose first answers look like `sample`.

    A look that is left out is scored as text.
    """
    counts = Counter(sample)
    total = counts.total()
    formulas = counts[Look.PLAIN] + counts[Look.MATHS]
    scorers = {Look.MATHS: "math", Look.CODE: "code"}
    if counts[Look.CODE] > 0.5 * total:
        return scorers | {Look.TEXT: "code", Look.PLAIN: "code"}
    if counts[Look.MATHS] >= 0.1 * total and formulas >= 0.5 * total:
        # In a set of maths, "yes" and "even" come in a box too.
        return scorers | {Look.TEXT: "math", Look.PLAIN: "math"}
    return scorers | {Look.PLAIN: "math"} if formulas >= 0.8 * total else scorers
