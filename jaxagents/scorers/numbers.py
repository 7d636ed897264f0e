"""Reads numbers exactly, as people and models write them."""

import re
from fractions import Fraction

DECIMAL_MARK = "decimal_mark"
"""This key of `Task.gold` is "comma" if the task's file writes 3,5 for three and a half."""
POINT_NUMBER = r"(?:[1-9]\d{0,2}(?:[,'\s]\d{3})+|\d+)(?:\.\d+)?"
"""This matches a number such as 1,234.5."""
COMMA_NUMBER = r"(?:[1-9]\d{0,2}(?:[.' \u00a0\u202f]\d{3})+|\d+)(?:,\d+)?"
"""This matches a number such as 1.234,5."""
_COMMA_NUMBER = re.compile(rf"(?<!\d)(?<!\d[.,]){COMMA_NUMBER}(?![.,]?\d)")

# The bounds keep a reply such as 1e999999999 from taking all memory.
_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3}){1,30}|\d{1,99})(?:\.\d{1,99})?|\.\d{1,99}"
_POWER = r"10\^[{(]?(?P<power>[-+]?\d{1,3})[})]?"
_FORMS = [
    re.compile(rf"(?P<sign>[-+]?)(?:\\?\$)?(?:{form})")
    for form in (
        rf"(?P<top>{_DECIMAL})(?:[eE](?P<power>[-+]?\d{{1,3}}))?",
        rf"(?:(?P<top>{_DECIMAL}) ?(?:\\times|\\cdot|[*x\u00d7\u00b7]) ?)?{_POWER}",
        rf"(?P<top>{_DECIMAL}) ?/ ?(?P<bottom>\d{{1,99}})",
        rf"\\[dt]?frac\{{(?P<top>{_DECIMAL})\}}\{{(?P<bottom>\d{{1,99}})\}}",
    )
]


def with_decimal_points(text: str, *, grouped_integers: bool = True) -> str:
    """Rewrites the numbers of a text that has decimal commas, so that 1.234,5 becomes 1234.5.

    Without `grouped_integers`, a number with no comma, such as 1.250, stays as it is.
    """

    def rewritten(number: re.Match[str]) -> str:
        if "," not in number[0] and not grouped_integers:
            return number[0]
        return re.sub(r"[^\d,]", "", number[0]).replace(",", ".")

    return _COMMA_NUMBER.sub(rewritten, text.replace("{,}", ","))


def as_number(text: str) -> Fraction | None:
    """Returns the value of a text that is one decimal, fraction or number in scientific notation.

    A comma sets off thousands where it can, as in 1,250. Elsewhere it is a decimal mark.
    """
    text = text.strip().replace("\u2212", "-").replace("{,}", ",")
    grouped = re.sub(r"(?<=\d)(?:,\\!|\\,|[' \u00a0\u202f])(?=\d{3}(?![\d/]))", ",", text)
    spellings = (grouped, with_decimal_points(text, grouped_integers=False))
    matches = (form.fullmatch(spelling) for spelling in spellings for form in _FORMS)
    parts = next((match.groupdict() for match in matches if match), None)
    if parts is None or not (bottom := int(parts.get("bottom") or 1)):
        return None
    top = Fraction(parts["sign"] + (parts["top"] or "1").replace(",", ""))
    return top / bottom * Fraction(10) ** int(parts.get("power") or 0)
