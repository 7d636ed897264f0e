"""Writes pieces of a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable

ANY_TEXT = "(?s:.*)"


class Rules:
    """Collects the named rules of a grammar, for the pieces that cannot be written in line."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def terminal(self, expression: str) -> str:
        """Defines text that is matched as one piece, and returns its name."""
        name = f"TEXT_{len(self._lines)}"
        self._lines.append(f"{name}: {expression}")
        return name

    def shortest(self, expression: str) -> str:
        """Defines text that ends as soon as it matches, and returns its name."""
        name = f"shortest_{len(self._lines)}"
        self._lines.append(f"{name}[lazy]: {expression}")
        return name

    def grammar(self, start: str) -> str:
        """Returns the whole grammar."""
        return "\n".join([f"start: {start}", *self._lines])


def literal(text: str) -> str:
    """Returns the rule that matches exactly `text`."""
    return json.dumps(text, ensure_ascii=False)


def any_of(options: Iterable[str]) -> str:
    """Returns the rule that matches any one of these rules."""
    return f"({' | '.join(dict.fromkeys(options))})"


def regex(pattern: str) -> str:
    """Returns the rule that matches a whole regular expression. As in JSON, `\\d` is 0 to 9."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def containing(pattern: str) -> str:
    """Returns the rule for text in which `pattern` is found, as JSON Schema's `pattern` means.

    A grammar always matches whole text, so each alternative that has no anchor is padded.
    """
    alternatives: list[list[str]] = [[]]
    depth = 0
    for piece in re.findall(r"\\.|\[(?:\\.|[^\]\\])*\]|.", pattern, re.S):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(piece)
    padded = []
    for pieces in alternatives:
        pieces = pieces[1:] if pieces[:1] == ["^"] else [ANY_TEXT, *pieces]
        pieces = pieces[:-1] if pieces[-1:] == ["$"] else [*pieces, ANY_TEXT]
        padded.append("".join(pieces))
    return regex("|".join(padded))


def without(pattern: str) -> str:
    """Returns the rule for text in which `pattern` is not found."""
    return f"{regex(ANY_TEXT)} & ~{containing(pattern)}"
