"""Finds the options of a multiple-choice question, wherever a record keeps them."""

import functools
import hashlib
import itertools
import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS
from typing import NamedTuple

from jaxagents.data.record import Record, fold

CHOICES = ("choices", "options", "answer_choices", "endings")
# A column of one option is named by a stem and a mark, as in option_a or ending0.
_STEMS = ("", "option", "choice", "op", "ending")
_SERIES = (LETTERS.lower(), [str(n) for n in range(26)], [str(n) for n in range(1, 27)])
_WRONG = re.compile(r"(?:(?:incorrect|wrong)answer|distractor)(?:s|\d\d?)")
_MARK = r"(?:\\text(?:bf|rm)?\s*\{{\s*)?[(\[\uff08]?{} ?[.):\]\uff09\uff0e\u3001](?:\s*\}})?"


class Options(NamedTuple):
    texts: tuple[str, ...]
    labels: tuple[str, ...]
    fields: tuple[str, ...]
    """Where they came from. Options that are part of the question have none."""
    lettered: bool = False
    """Whether the record itself puts a letter before each."""


def read_options(record: Record, field: str) -> Options:
    """Options in one field: a list, an object, or a text such as "A) 6 B) 9"."""
    value, labels = record.structure(field), None
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        # As in [{"A": "6"}, {"B": "9"}], where Parquet gives every item the keys of all.
        pairs = [pair for item in value for pair in item.items() if pair[1] is not None]
        if len(pairs) == len(value) == len(dict(pairs)):
            value = dict(pairs)
    if isinstance(value, str):
        marked = _marked(value, LETTERS) or _marked(value, LETTERS.lower())
        if marked:
            return _checked(record, marked, None, (field,))._replace(lettered=True)
    elif isinstance(value, dict) and "text" in value:
        value, labels = value["text"], value.get("label")
    elif isinstance(value, dict):
        # Parquet gives every row the keys of the longest.
        labels = [label for label, text in value.items() if text is not None]
        if all(len(label) == 1 for label in labels):
            labels.sort()
        value = [value[label] for label in labels]
    elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
        if "text" not in value[0]:
            paths = " or ".join(f"choices={field}.*.{key}" for key in value[0])
            raise record.error(field, f"holds objects. Name their text with the mapping {paths}")
        value, labels = [item.get("text") for item in value], [item.get("label") for item in value]
    return _checked(record, value, labels, (field,))


def option_columns(record: Record) -> tuple[str, ...]:
    """Columns such as A, B, C or option1, option2, in order."""
    return _series(tuple(record.values))


@functools.lru_cache(maxsize=256)
def _series(keys: tuple[str, ...]) -> tuple[str, ...]:
    for stem, marks in itertools.product(_STEMS, _SERIES):
        by_mark = {fold(key).removeprefix(stem): key for key in keys if fold(key).startswith(stem)}
        found = tuple(by_mark[mark] for mark in itertools.takewhile(by_mark.__contains__, marks))
        if len(found) > 1 and (stem or marks[0] == "a"):
            return found
    return ()


def read_columns(record: Record, columns: Sequence[str]) -> Options | None:
    """None for a row whose columns are all blank, as an open question's are."""
    texts = [record.text(column) for column in columns]
    while texts and not texts[-1]:
        texts.pop()
    return _checked(record, texts, None, tuple(columns)) if texts else None


def wrong_columns(record: Record) -> list[str]:
    """The fields of the wrong options, where the right one is kept apart, as in GPQA."""
    return [key for key in record.values if _WRONG.fullmatch(fold(key)) and record.get(key)]


def shuffled(record: Record, right: str, columns: Sequence[str], seed: str) -> Options:
    """The order depends only on `seed` and the texts, so the right one is not always first."""
    texts = [right]
    for column in columns:
        value = record.structure(column) if fold(column).endswith("s") else record.get(column)
        texts += [record.as_text(column, v) for v in (value if type(value) is list else [value])]
    texts.sort(key=lambda text: hashlib.sha256(f"{seed}\n{text.strip()}".encode()).digest())
    return Options(tuple(map(str.strip, texts)), tuple(LETTERS[: len(texts)]), tuple(columns))


def options_in(question: str) -> Options | None:
    """The lettered options that a question lists."""
    texts = _marked(question, LETTERS) if "A" in question and "B" in question else []
    if not texts or not all(texts):
        return None
    # An instruction may follow the last option.
    ends = "\n\n" if any("\n" in text for text in texts[:-1]) else "\n"
    texts[-1] = texts[-1].partition(ends)[0].strip()
    return Options(tuple(texts), tuple(LETTERS[: len(texts)]), (), lettered=True)


def listed_under(question: str, options: Options) -> str:
    """The question, followed by its options unless it has them."""
    pairs = list(zip(LETTERS, options.texts, strict=False))
    if not options.fields or all(
        re.search(rf"\b{letter}[.):]\s*{re.escape(text)}", question) for letter, text in pairs
    ):
        return question
    return question + "".join(f"\n{letter}. {text}" for letter, text in pairs)


def _marked(text: str, letters: str) -> list[str]:
    """The texts after the marks A, B and so on. The list starts at the last A that has a B."""

    def marks(letter: str, start: int) -> list[re.Match[str]]:
        pattern = re.compile(r"(?:(?<![^\s,;:$\uff1a\uff0c])|(?=\\))" + _MARK.format(letter))
        found = list(pattern.finditer(text, start))
        # "vitamin B." inside an option is no mark, if there is one that starts a line.
        return [m for m in found if text[m.start() - 1 : m.start()] in ("\n", "")] or found

    for first in marks(letters[0], 0)[:-6:-1]:
        found = [first]
        for letter in letters[1:]:
            if not (following := marks(letter, found[-1].end())):
                break
            found.append(following[0])
        if len(found) > 1:
            ends = [*(mark.start() for mark in found[1:]), len(text)]
            return [_tidy(text[mark.end() : end]) for mark, end in zip(found, ends, strict=True)]
    return []


def _tidy(option: str) -> str:
    """Without what parts it from the next, or ends a formula that holds all the options."""
    option = re.sub(r"^\\ |\\q?quad$", "", option.strip(" \t\n,;")).strip()
    return option.removesuffix("$") if option.count("$") == 1 else option


def _checked(record: Record, value: object, labels: object, fields: tuple[str, ...]) -> Options:
    if not isinstance(value, list) or not 2 <= len(value) <= len(LETTERS):
        raise record.error(fields[0], f"must be a list of 2 to {len(LETTERS)} options")
    texts = [record.as_text(fields[0], option).strip() for option in value]
    marks = [re.match(_MARK.format(LETTERS[i]) + r"\s*", text) for i, text in enumerate(texts)]
    if all(marks):
        texts = [mark.string[mark.end() :] for mark in marks if mark]
    if not isinstance(labels, list) or len(labels) != len(texts) or None in labels:
        labels = list(LETTERS[: len(texts)])
    return Options(tuple(texts), tuple(str(x).upper() for x in labels), fields, all(marks))
