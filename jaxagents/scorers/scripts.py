"""Lets the scorers read any writing system. The classes of characters are Unicode's own."""

import unicodedata

import regex

UNSPACED = r"(?=\p{L})[\p{lb=Ideographic}\p{lb=CJ}\p{lb=Complex_Context}]\p{M}*"
"""This matches one character of a script with no spaces, such as Chinese, Japanese or Thai."""

_WIDTH_VARIANTS = regex.compile(r"[\uff00-\uffef]+")
_ASCII_MARKS = {
    r"\p{Format}": "",
    r"\p{Dash}": "-",
    r"\p{Sentence_Terminal}": ". ",
    r"\p{Terminal_Punctuation}": ", ",
    # A mark between two digits stays, or they would join into another number.
    r"(?<!\d)\p{P}|\p{P}(?!\d)": '"',
}


def with_ascii_marks(text: str) -> str:
    """Returns the text with ASCII in place of other punctuation and of full-width characters."""
    if text.isascii():
        return text
    text = _WIDTH_VARIANTS.sub(lambda run: unicodedata.normalize("NFKC", run[0]), text)
    for kind, mark in _ASCII_MARKS.items():
        text = regex.sub(rf"(?!\p{{ASCII}})(?:{kind})", mark, text)
    return text


def is_unspaced(text: str) -> bool:
    """Returns whether the text has a character of a script with no spaces."""
    return not text.isascii() and bool(regex.search(UNSPACED, text))


def spaced(text: str) -> str:
    """Returns the text with each character of a script with no spaces set apart as a word."""
    return text if text.isascii() else regex.sub(UNSPACED, r" \g<0> ", text)
