"""Finds where a reply commits to its answer: in a box, or after "the answer is"."""

import re

_BOX_OR_BRACE = re.compile(
    r"(?P<box>\\(?:boxed|fbox|framebox)\s*\{)|\\boxed +(?P<bare>[^\s${}]*[^\s${}.,])|\\.|[{}]"
)
# What stands between the boxes of one answer in several parts, or of several guesses.
_JOINER = re.compile(r"(?:[\s$,;/&]|\\[()\[\],; ]|\\q?quad|\\text\{|\}|or|and|[a-z]\w{0,2} ?=)*+")
_STATEMENT = re.compile(
    r"\banswer\b[ *]*+(?:(?:is|(?:would|must|should|will) be)\b|(?=[:=\uff1a]|\(?(?-i:[A-Z])\W*$))"
    r"|\bchoose\b(?= \(?(?-i:[A-Z]|option))|\b(?:correct|right|best) (?:option|choice) is\b"
    r"|<answer>|^####(?= *-?\$?\d[\d.,/]* *$)|答案[是为]?",
    re.I | re.M,
)
_STYLE = re.compile(r"\\(?:text(?:bf|it|rm|tt)?|math(?:bf|rm|it|sf)|mbox|emph)\s*\{([^{}]*)\}")


def last_boxes(text: str) -> tuple[list[str], int]:
    """What the last box holds, with those listed just before it, and where it ends.

    An earlier box that words set apart was corrected, so it does not count.
    """
    boxes: list[tuple[int, int, str]] = []
    opened: list[re.Match[str]] = []
    for token in _BOX_OR_BRACE.finditer(text):
        if token["bare"]:
            boxes.append((token.start(), token.end(), token["bare"]))
        elif token["box"] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened and (start := opened.pop())["box"]:
            holds_a_box = boxes and boxes[-1][0] > start.start()
            if not holds_a_box and (inside := text[start.end() : token.start()].strip()):
                boxes.append((start.start(), token.end(), inside))
    first = len(boxes) - 1
    while first > 0 and _JOINER.fullmatch(text, boxes[first - 1][1], boxes[first][0]):
        first -= 1
    return list(dict.fromkeys(box[2] for box in boxes[first:])), boxes[-1][1] if boxes else 0


def statements(text: str) -> list[str]:
    """What follows each of the last few "the answer is", latest first."""
    starts = [found.end() for found in _STATEMENT.finditer(text)][:-6:-1]
    return [text[start:].partition("</answer>")[0].lstrip(" \t\n*:=\uff1a") for start in starts]


def unstyled(text: str) -> str:
    """The text without LaTeX's fonts and spaces, and without the marks around it."""
    for _ in range(2):  # As in \text{\textbf{B}}.
        text = _STYLE.sub(r"\1", text)
    return re.sub(r"\\[()\[\],;! ]", " ", text).strip(" \t\n*$`")
