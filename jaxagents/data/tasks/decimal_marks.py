"""Decides whether a file's gold answers write decimals with a point or with a comma.

1,250 may be either, and 3,5 may be a decimal or a list of two numbers. So the whole file decides.
"""

from collections.abc import Sequence

import regex

from jaxagents.data.tasks.looks import Look
from jaxagents.data.tasks.row import Row
from jaxagents.scorers.numbers import COMMA_NUMBER, DECIMAL_MARK, POINT_NUMBER, with_decimal_points
from jaxagents.types.errors import UserError

POINT, COMMA = MARKS = ("point", "comma")
# This matches one number, with any sign, currency, exponent or unit.
_QUANTITY = regex.compile(
    r"[-+\u2212\p{Sc}\s]*+(\d(?:[\d.,'\s]*\d)?)(?:[eE][-+]?\d+)?(?:[%\u00b0\p{Sc}\s]\D*)?"
)


def decimal_mark(rows: Sequence[Row]) -> str:
    """Returns the mark that the rows' numbers show. It raises a `UserError` if that is in doubt."""
    first_with = {_possible_marks(row): row for row in reversed(rows)}
    point, comma, either = (first_with.get(marks) for marks in ((POINT,), (COMMA,), MARKS))
    if not comma:
        # Spreadsheets part their cells with semicolons where the comma is the decimal mark.
        if either and not point and either.delimiter == ";":
            raise _ambiguous(either, "its mark may set off decimals or thousands")
        return POINT
    has_latex = any(row.has_latex for row in rows)
    if not point and not has_latex:
        return COMMA
    # Sets of maths list their solutions as 3,5. In a set of trivia, each number is read by itself.
    is_prose = sum(row.look is Look.TEXT for row in rows) > len(rows) / 2
    if is_prose or (point and has_latex):
        return POINT
    raise _ambiguous(comma, "it may be a decimal or a list")


def read_with_commas(row: Row) -> None:
    """Rewrites a gold that is a number with a decimal point, and marks the task for its scorer."""
    if COMMA in _possible_marks(row):
        row.answers = (with_decimal_points(row.quantity),)
        row.as_written = (row.answers[0].partition(" (")[0],)  # A unit in brackets is no maths.
    if row.look and all(map(_QUANTITY.fullmatch, row.answers)):
        row.gold[DECIMAL_MARK] = COMMA


def _possible_marks(row: Row) -> tuple[str, ...]:
    """Returns the marks under which the row's gold is a number, if it has a point or a comma."""
    quantity = _QUANTITY.fullmatch(row.quantity)
    if not quantity or not regex.search("[.,]", quantity[1]):
        return ()
    forms = {POINT: POINT_NUMBER, COMMA: COMMA_NUMBER}
    return tuple(mark for mark, form in forms.items() if regex.fullmatch(form, quantity[1]))


def _ambiguous(row: Row, reason: str) -> UserError:
    return UserError(
        f"{row.where}: the gold {row.quantity[:60]!r} is ambiguous: {reason}, and the other rows "
        "do not settle it. State the file's decimal mark with --field decimal_mark=comma or "
        "decimal_mark=point, or in a run with data.fields.decimal_mark."
    )
