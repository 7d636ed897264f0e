"""Picks the maths out of a reply's words."""

import re

import regex

from jaxagents.scorers.final_answer import last_boxes, statements
from jaxagents.scorers.scripts import UNSPACED

_LAST_CHARS = 4000
_MARKED = r"\$\$[^$]+\$\$|(?<![\\\d])\$(?!\s)[^$\n]+(?<!\s)\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\]"
_COMMAND = r"\\(?:text\w*|math\w+|mbox|operatorname|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+"
FUNCTION_NAMES = r"(?:sqrt|(?:arc)?(?:sin|cos|tan)h?|cot|sec|csc|log|exp|or|and|percent)\b"
_WORD = (
    rf"(?<![\w{{])(?!{FUNCTION_NAMES})(?:[^\W\d_]{{3,}}(?:'\w+)?|[aI](?= [a-z]{{2}})"
    r"|(?i:i[sftn]|so|o[fnk]|to|we|be|by|a[tsn]|m[ye]|no|he|up|us|do)\b)"
    rf"|{UNSPACED}|(?![\x00-\x7f\uff0e])[\p{{Terminal_Punctuation}}\p{{Quotation_Mark}}\u3000-\u303f]"
)
# Whatever the first group matches is stepped over, so the words inside it do not end a formula.
_BREAK = regex.compile(
    rf"({_MARKED}|{_COMMAND})|{_WORD}|[.:?](?=\s)|\n|\*\*(?!\d)|(?<!\w)\*\*", regex.S
)
_DELIMITER = re.compile(r"(?<!\\)\$|(?<!\\)\\[()\[\]]")
_LOOSE_START = re.compile(r"^(?:[\s,;:*`=\u2248]|(?:and|or)\b)+")
_LOOSE_END = re.compile(r"(?:[\s,;:.*`(]|\b(?:and|or))$")


def final_formula(reply: str) -> str:
    """The last box; else the first formula after "the answer is"; else the last formula."""
    if boxes := last_boxes(reply)[0]:
        return ", ".join(map(undelimited, boxes))
    reply = reply[-_LAST_CHARS:]
    for stated in statements(reply):
        if found := formulas(stated):
            return found[0]
    found = formulas(reply)
    # A lone letter at the end is more often prose than the answer.
    return "".join(([text for text in found if re.search(r"[\d\\+^=]", text)] or found)[-1:])


def formulas(text: str) -> list[str]:
    """The stretches of maths between a text's words and sentences."""
    pieces, start = [], 0
    for found in _BREAK.finditer(text):
        if not found[1]:
            pieces.append(text[start : found.start()])
            start = found.end()
    trimmed = map(_trimmed, [*pieces, text[start:]])
    return [piece for piece in trimmed if re.search(r"[^\W_]", piece)]


def undelimited(text: str) -> str:
    return _DELIMITER.sub("", text).strip()


def _trimmed(piece: str) -> str:
    piece = _LOOSE_START.sub("", undelimited(piece))
    # A remark in brackets is cut by its first word, as in "42 (6 times 7)".
    if piece.count("(") > piece.count(")") + piece.count("]"):
        piece = piece.rpartition(" (")[0] or piece
    while loose := _LOOSE_END.search(piece, max(len(piece) - 4, 0)):
        piece = piece[: loose.start()]
    return piece
