"""Parses a list or an object that JSON, Python or NumPy printed into a cell."""

import ast
import json
import re
import warnings
from typing import Any

from jaxagents.support.garbage import safe_parsing

# Python's parser needs hundreds of bytes for each character of a literal.
_MAX_CHARS = 1_000_000
_TOKEN = re.compile(
    r"""(?P<gap>\s*+)(?:(?P<text>[bu]?(?:"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'))"""
    r"|(?P<type>\b(?:array|list|np\.\w+)(?=\())|(?P<dtype>,\s*+dtype=(?:'[^']*+'|\w++))"
    r"|(?P<number>-?\d[\d.]*+(?:e[-+]?\d+)?)|(?P<open>[\[{(])|(?P<close>[\]})])|\S)"
)


def parse_printed(text: str) -> Any:
    """Returns the value that the text spells, in JSON's types. It never runs the text."""
    try:
        return json.loads(text)
    except ValueError:
        if len(text) > _MAX_CHARS:
            raise
    with safe_parsing(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of the backslashes of LaTeX.
        return json.loads(json.dumps(ast.literal_eval(_as_python(text))))


def _as_python(text: str) -> str:
    """Rewrites what NumPy printed as a Python literal.

    NumPy prints types and no commas, and Python would join ['a' 'b'] into one string.
    """
    parts = []
    after_value = False
    for token in _TOKEN.finditer(text):
        kind = token.lastgroup
        starts_value = kind in ("text", "number", "open", "type")
        lacks_comma = after_value and starts_value and (token["gap"] or kind == "text")
        parts.append("," if lacks_comma else token["gap"])
        if kind not in ("type", "dtype"):
            parts.append(token[0].lstrip())
        after_value = kind in ("text", "number", "close")
    return "".join(parts)
