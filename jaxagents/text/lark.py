"""Writes pieces of a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Iterable, Mapping

ANY_TEXT = "(?s:.*)"


class Rules:
    """Collects the named rules of a grammar, for the pieces that cannot be written in line.

    `controls` has the id of each control token, and `control_pattern` matches any of them.
    """

    def __init__(self, controls: Mapping[str, int], control_pattern: str) -> None:
        self._controls, self._control_pattern = controls, control_pattern
        self._lines: list[str] = []
        self._names: dict[str, str] = {}

    def exactly(self, text: str) -> str:
        """Returns the rule that matches a template's text, with its control tokens as tokens."""
        pieces = filter(None, re.split(f"({self._control_pattern})", text))
        controls = self._controls
        return " ".join(f"<[{controls[p]}]>" if p in controls else literal(p) for p in pieces)

    def named(self, key: str, define: Callable[[], str]) -> str:
        """Defines one rule for each key, and returns its name. `define` may ask for that name."""
        if key not in self._names:
            name = self._names[key] = f"rule_{len(self._names)}"
            self._lines.append(f"{name}: {define()}")
        return self._names[key]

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
