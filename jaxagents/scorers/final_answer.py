"""Finds where a reply commits to its answer: in a box, after "the answer is", or at its end."""

import re

import regex

from jaxagents.scorers.scripts import UNSPACED

_BOX_OR_BRACE = re.compile(
    r"(?P<box>\\(?:boxed|fbox|framebox)\s*\{)|\\boxed +(?P<bare>[^\s${}]*[^\s${}.,])|\\.|[{}]"
)
# This stands between the boxes of one answer in several parts, or of several guesses.
_JOINER = re.compile(r"(?:[\s$,;/&]|\\[()\[\],; ]|\\q?quad|\\text\{|\}|or|and|[a-z]\w{0,2} ?=)*+")
_STATEMENT = re.compile(
    r"\banswer\b[ *]*+(?:(?:is|(?:would|must|should|will) be)\b|(?=[:=\uff1a]|\(?(?-i:[A-Z])\W*$))"
    r"|\bchoose\b(?= \(?(?-i:[A-Z]|option))|\b(?:correct|right|best) (?:option|choice) is\b"
    r"|<answer>|^####(?= *-?\$?\d[\d.,/]* *$)|答案[是为]?",
    re.I | re.M,
)
_STYLE = re.compile(r"\\(?:text(?:bf|it|rm|tt)?|math(?:bf|rm|it|sf)|mbox|emph)\s*\{([^{}]*)\}")

# The patterns from here on pick formulas out of prose.
_LAST_CHARS = 4000
_MARKED = r"\$\$[^$]+\$\$|(?<![\\\d])\$(?!\s)[^$\n]+(?<!\s)\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\]"
_COMMAND = r"\\(?:text\w*|math\w+|mbox|operatorname|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+"
FUNCTION_NAMES = r"(?:sqrt|(?:arc)?(?:sin|cos|tan)h?|cot|sec|csc|log|exp|or|and|percent)\b"
_WORD = (
    rf"(?<![\w{{])(?!{FUNCTION_NAMES})(?:[^\W\d_]{{3,}}(?:'\w+)?|[aI](?= [a-z]{{2}})"
    r"|(?i:i[sftn]|so|o[fnk]|to|we|be|by|a[tsn]|m[ye]|no|he|up|us|do)\b)"
    rf"|{UNSPACED}|(?![\x00-\x7f\uff0e])[\p{{Terminal_Punctuation}}\p{{Quotation_Mark}}\u3000-\u303f]"
)
# (*SKIP)(*FAIL) steps over marked maths and commands, so words inside them do not end a formula.
_BREAK = regex.compile(
    rf"(?:{_MARKED}|{_COMMAND})(*SKIP)(*FAIL)|{_WORD}|[.:?](?=\s)|\n|\*\*(?!\d)|(?<!\w)\*\*",
    regex.S,
)
_DELIMITER = re.compile(r"(?<!\\)\$|(?<!\\)\\[()\[\]]")
_LOOSE_START = re.compile(r"^(?:[\s,;:*`=\u2248]|(?:and|or)\b)+")
_LOOSE_END = re.compile(r"(?:[\s,;:.*`(]|\b(?:and|or))$")


def last_boxes(text: str) -> tuple[list[str], int]:
    """Returns what the last box holds, after any boxes listed just before it, and where it ends.

    An earlier box that words set apart was corrected, so it does not count.
    """
    boxes: list[tuple[int, int, str]] = []  # Each is a start, an end and the content.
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
    """Returns what follows each of the last five "the answer is", latest first."""
    starts = reversed([statement.end() for statement in _STATEMENT.finditer(text)][-5:])
    return [text[start:].partition("</answer>")[0].lstrip(" \t\n*:=\uff1a") for start in starts]


def unstyled(text: str) -> str:
    """Returns the text without LaTeX's fonts and spaces, and without the marks around it."""
    for _ in range(2):  # Styles may nest, as in \text{\textbf{B}}.
        text = _STYLE.sub(r"\1", text)
    return re.sub(r"\\[()\[\],;! ]", " ", text).strip(" \t\n*$`")


def final_formula(reply: str) -> str:
    """Returns the last box, or the first formula after "the answer is", or the last formula."""
    if boxes := last_boxes(reply)[0]:
        return ", ".join(map(undelimited, boxes))
    reply = reply[-_LAST_CHARS:]
    for stated in statements(reply):
        if candidates := formulas(stated):
            return candidates[0]
    candidates = formulas(reply) or [""]
    # A lone letter at the end is more often prose than the answer.
    return ([text for text in candidates if re.search(r"[\d\\+^=]", text)] or candidates)[-1]


def formulas(text: str) -> list[str]:
    """Returns the stretches of maths between a text's words and sentences."""
    pieces = map(_trimmed, _BREAK.split(text))
    return [piece for piece in pieces if re.search(r"[^\W_]", piece)]


def undelimited(text: str) -> str:
    """Returns the text without the marks that open and close maths, such as dollar signs."""
    return _DELIMITER.sub("", text).strip()


def _trimmed(piece: str) -> str:
    piece = _LOOSE_START.sub("", undelimited(piece))
    # A remark in brackets is cut by its first word, as in "42 (6 times 7)".
    if piece.count("(") > piece.count(")") + piece.count("]"):
        piece = piece.rpartition(" (")[0] or piece
    while loose := _LOOSE_END.search(piece, max(len(piece) - 4, 0)):
        piece = piece[: loose.start()]
    return piece
