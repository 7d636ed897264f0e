"""Numbers as people and models write them, read exactly."""

import re
from fractions import Fraction

# The bounds keep a reply such as 1e999999999 from taking all memory.
_DECIMAL = r"(?:\d{1,3}(?:,\d{3}){1,30}|\d{1,99})(?:\.\d{1,99})?|\.\d{1,99}"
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


def as_number(text: str) -> Fraction | None:
    """The value of a text that is one decimal, fraction or number in scientific notation."""
    text = text.strip().replace("\u2212", "-")
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,| )(?=\d{3}(?![\d/]))", ",", text)
    found = next(filter(None, (form.fullmatch(text) for form in _FORMS)), None)
    if found is None:
        return None
    parts = found.groupdict()
    if not (bottom := int(parts.get("bottom") or 1)):
        return None
    top = Fraction(parts["sign"] + (parts["top"] or "1").replace(",", ""))
    return top / bottom * Fraction(10) ** int(parts.get("power") or 0)
