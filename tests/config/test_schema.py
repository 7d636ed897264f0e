"""The manual's table of config keys says what the schema says."""

import re
from pathlib import Path

from jaxagents.config.keys import ANY_NUMBER, Range, Trait
from jaxagents.config.schema import KEYS

PAGE = Path(__file__).parents[2] / "docs/configuration.md"
TYPES = {bool: "true or false", str: "text", list: "a list", dict: "options"}


def as_typed(value):
    if isinstance(value, list):
        return f"[{','.join(value)}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def values_of(key):
    if not isinstance(key.allowed, Range):
        return ", ".join(f"`{choice}`" for choice in key.allowed)
    if Trait.FUNCTION in key.traits:
        return "data or a function" if Trait.DATA in key.traits else "a function"
    if key.type is None and key.python_type not in (int, float):
        return TYPES[key.python_type]
    words = "any number" if key.allowed is ANY_NUMBER else key.allowed.words
    return f"a list, each {words}" if key.python_type is list else words


def start_of_row(name, key):
    default = "" if key.default in ("", [], {}) else f"`{as_typed(key.default)}`"
    on_resume = "may change" if Trait.MAY_CHANGE in key.traits else "fixed"
    return f"| `{name}` | {default} | {values_of(key)} | {on_resume} | {key.meaning}"


def test_the_manual_has_a_row_for_each_key_and_no_other():
    rows = re.findall(r"^\| `.*", PAGE.read_text(), re.M)
    unlinked = [re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", row) for row in rows]
    starts = tuple(start_of_row(name, key) for name, key in KEYS.items())
    missing = [f"{start} |" for start in starts if not any(r.startswith(start) for r in unlinked)]
    assert not missing, "docs/configuration.md needs these rows:\n" + "\n".join(missing)
    assert [row for row in unlinked if not row.startswith(starts)] == []
