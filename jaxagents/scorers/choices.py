"""Tells which option of a multiple-choice question a reply picks."""

import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

from jaxagents.scorers.final_answer import last_boxes, statements, unstyled
from jaxagents.scorers.numbers import as_number
from jaxagents.scorers.scripts import spaced, with_ascii_marks

_REASON = r"\b(?:because|since|as|given|due to|which|whereas|while|but|not)\b"
_VERDICT = r"is (?:correct|right|the (?:correct|right|best|answer))\b"
_LABEL = re.compile(
    r"(?i:(?:option|choice)\s+)?[(\[]?("
    rf"[A-Z](?=[.):\]*$,;]|\s+[-(]|[ \t]*(?:\n|$)| (?:{_REASON}|{_VERDICT}))"
    r"|[a-z](?=\W*$|\) ))"
)
# After "the answer is" any capital is a label, but for the words "A" and "I".
_STATED_LABEL = re.compile(r"(?i:(?:option|choice)\s+)?[(\[]?([B-HJ-Z]|[AI](?= (?:or|and) ))\b")
_NEXT_GUESS = re.compile(r"[\s)\]*$]*+(?:,? ?(?:or|and)\b|[,/&])[\s(*$]*+([A-Z])\b(?! [a-z])")
_LATER_GUESS = re.compile(r"(?:^\W*|\b(?:or|and)\s+\(?)([A-Z])(?=\W*$|[.),])|\s([A-Z])[.)]\s")


def picked_option(reply: str, options: Sequence[str]) -> str | None:
    """Returns the option that a reply names by letter or by text, or None if it names not just one.

    A box counts before "the answer is", and that before the reasoning that led there.
    """
    reply = with_ascii_marks(reply)
    texts = [with_ascii_marks(option).strip() for option in options]
    boxes, end = last_boxes(reply)
    named = _same_text(reply, texts).union(*(_named(box, texts) for box in boxes))
    for stated in statements(reply[end:]):
        named = named or _named(stated, texts, stated=True)
    if not named and not boxes:
        named = _concluded(reply, texts) or _named(reply, texts)
    return options[min(named)] if len({options[index] for index in named}) == 1 else None


def _concluded(reply: str, options: Sequence[str]) -> set[int]:
    """Returns the options whose label is called right, or stands alone under the reasoning."""
    labels = re.findall(rf"(?<!or )(?<!and )\b([A-Z])[)*]* {_VERDICT}", reply)
    *above, last = reply.strip().split("\n")
    if above and not above[-1].strip() and (alone := re.fullmatch(r"\W*([A-Z])\W*", last[:20])):
        labels = [alone[1]]
    return {LETTERS.index(label) for label in labels if label in LETTERS[: len(options)]}


def _same_text(text: str, options: Sequence[str]) -> set[int]:
    """Returns the options that the whole text spells, or that are the same number."""

    def bare(text: str) -> str:
        return re.sub(r"[\s$]|(?<=\\)[dt](?=frac)", "", unstyled(text.rstrip(". ")))

    text = bare(text)
    if (number := as_number(text)) is not None:
        return {i for i, option in enumerate(options) if as_number(bare(option)) == number}
    if len(text) > 1:  # One letter is a label.
        for case in (str, str.casefold):
            if exact := {i for i, option in enumerate(options) if case(bare(option)) == case(text)}:
                return exact
    return set()


def _named(text: str, options: Sequence[str], *, stated: bool = False) -> set[int]:
    """Returns the options that a text names by label or by text, before it gives its reason.

    With `stated`, the text is what follows "the answer is".
    """
    text = unstyled(text)
    claim = re.split(_REASON, text, maxsplit=1)[0].rstrip(" ,")
    # This comes before labels, for an option such as "C. difficile".
    line = text.partition("\n")[0] if stated else text
    if exact := _same_text(line, options) or _same_text(claim, options):
        return exact
    letters = list(LETTERS[: len(options)])
    label = _LABEL.match(text) or (_STATED_LABEL.match(text) if stated else None)
    if label and label[1].upper() in letters:
        index = letters.index(label[1].upper())
        others = [guess[1]] if (guess := _NEXT_GUESS.match(text, label.end())) else []
        rest = claim[label.end() :].replace(options[index], "", 1)[:1000]
        # Once an answer is stated, the sentences after it may go through the other options.
        rest = re.split(r"\n|\. ", rest)[0] if stated else rest
        others += map("".join, _LATER_GUESS.findall(rest))
        return {index, *(letters.index(other) for other in others if other in letters)}
    if not stated:
        return _mentioned(text, options)
    return _mentioned(re.split(r"\n|\. ", claim)[0], options) or _mentioned(line, options)


def _mentioned(text: str, options: Sequence[str]) -> set[int]:
    """Returns the options whose text occurs as whole words, and not after "not"."""
    mentioned = set()
    text = spaced(text.casefold())
    # The longest goes first, so that "type 2 diabetes" does not also name "diabetes".
    for index in sorted(range(len(options)), key=lambda i: -len(options[i])):
        phrase = re.escape(spaced(unstyled(options[index].rstrip(".")).casefold()).strip())
        text, count = re.subn(rf"(?<!not )(?<![\w./{{^-]){phrase}(?![\w}}]|[./]\d)", " ", text)
        if count and phrase:
            mentioned.add(index)
    return mentioned
