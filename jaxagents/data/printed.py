"""Parses a list or an object that JSON, Python or NumPy printed into a cell."""

import ast
import json
import re
import warnings
from typing import Any

# Python's parser needs hundreds of bytes for each character of a literal.
_MAX_CHARS = 1_000_000
_TOKEN = re.compile(
    r"""(?P<text>[bu]?(?:"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'))"""
    r"|(?P<numpy>\b(?:array|list|np\.\w+)(?=\()|,\s*+dtype=(?:'[^']*+'|\w++))"
    r"|(?P<number>-?\d[\d.]*+(?:e[-+]?\d+)?)|(?P<open>[\[{(])|(?P<close>[\]})])|\S"
)


def parse_printed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        if len(text) > _MAX_CHARS:
            raise
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About the backslashes of LaTeX.
        return json.loads(json.dumps(ast.literal_eval(_as_python(text))))


def _as_python(text: str) -> str:
    """NumPy prints types and no commas, and Python would join ['a' 'b'] into one string."""
    parts, end, before = [], 0, None
    for token in _TOKEN.finditer(text):
        gap, end, kind = text[end : token.start()], token.end(), token.lastgroup
        follows = before in ("text", "number", "close") and kind in ("text", "number", "open")
        if kind != "numpy":
            parts += ["," if follows and (gap or kind == "text") else gap, token[0]]
            before = kind
        elif before == "close" and gap:
            parts.append(",")
            before = None
    return "".join(parts)
