"""Tells which option of a multiple-choice question a reply picks."""

import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

_STATED = re.compile(r"(?i:\banswer\b(?:\s+is)?|\bchoose\b)[\s:*]*|\\boxed\{(?:\\text\{)?")
_LABEL = re.compile(
    r"(?i:(?:option|choice)\s+)?[(\[]?([A-Z](?=[.):\]*},]|\s+[-(]|[ \t]*(?:\n|$))|[a-z](?=\W*$))"
)


def picked_option(reply: str, options: Sequence[str]) -> int | None:
    """The option that a reply names by letter or by text; None if it names none, or several."""
    stated = list(_STATED.finditer(reply))
    # What follows the last "the answer is" counts before the reasoning that led there.
    for text in (reply[stated[-1].end() :] if stated else "", reply):
        if named := _named(text.strip(" \t\n*$`"), options):
            return min(named) if len({options[index] for index in named}) == 1 else None
    return None


def _named(text: str, options: Sequence[str]) -> set[int]:
    letters = LETTERS[: len(options)]
    if len(text) > 1:
        # This comes before labels, for an option such as "C. difficile".
        for same in (str, str.casefold):
            bare = same(text.rstrip("."))
            if exact := {i for i, option in enumerate(options) if same(option.rstrip(".")) == bare}:
                return exact
    label = _LABEL.match(text)
    if label and label[1].upper() in letters:
        index = letters.index(label[1].upper())
        rest = text[label.end() :].replace(options[index], "", 1)
        others = re.findall(
            r"(?:^\W*|\b(?:or|and)\s+\(?)([A-Z])(?=\W*$|[.),])|\s([A-Z])[.)]\s", rest
        )
        return {index, *(letters.index(a or b) for a, b in others if (a or b) in letters)}
    found = set()
    text = text.casefold()
    # Longest first, so that "type 2 diabetes" does not also name "diabetes".
    for index in sorted(range(len(options)), key=lambda i: -len(options[i])):
        phrase = re.escape(options[index].rstrip(".").casefold())
        text, count = re.subn(rf"(?<![\w.-]){phrase}(?!\w|\.\d)", " ", text)
        if count and phrase:
            found.add(index)
    return found
