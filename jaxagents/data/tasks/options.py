"""Finds the options of a multiple-choice question, wherever a record keeps them."""

import functools
import hashlib
import itertools
import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from jaxagents.data.formats.record import Record, fold

# A column of one option is named by a stem and a mark, as in option_a or ending0.
_STEMS = ("", "option", "choice", "op", "ending")
_SERIES = (LETTERS.lower(), [str(n) for n in range(26)], [str(n) for n in range(1, 27)])
_WRONG = re.compile(r"(?:(?:incorrect|wrong)answer|distractor)(?:s|\d\d?)")
# Formatted with a letter, this matches the mark before an option, such as "B." or "\text{(B)}".
_MARK = r"(?:\\text(?:bf|rm)?\s*\{{\s*)?[(\[\uff08]?{} ?[.):\]\uff09\uff0e\u3001](?:\s*\}})?"


class Options(NamedTuple):
    """Holds the options of one question, in the order in which the model is shown them."""

    texts: tuple[str, ...]
    labels: tuple[str, ...]
    """These are what the record calls the options, in upper case, or else A, B and so on."""
    fields: tuple[str, ...]
    """These are the fields that held them. Options that are part of the question have none."""
    lettered: bool = False
    """This is set if the record itself puts a letter before each."""


def stored_options(
    record: Record, fields: Sequence[str], columns: tuple[str, ...] | None
) -> Options | None:
    """Returns the options in `columns`, or else in the first of `fields`, or else in a series.

    A series is columns such as A, B, C or option1, option2. An open question gives None.
    """
    if not columns and (field := record.first(fields)) and record.structure(field) not in ([], {}):
        return _options_in_field(record, field)
    columns = columns or _series(tuple(record.values))
    texts = [record.text(column) for column in columns]
    while texts and not texts[-1]:
        texts.pop()
    return _checked(record, texts, None, columns) if texts else None


def wrong_columns(record: Record) -> tuple[str, ...]:
    """Returns the fields of the wrong options, where the right one is kept apart, as in GPQA."""
    return tuple(key for key in record.values if _WRONG.fullmatch(fold(key)) and record.get(key))


def shuffled(record: Record, right: str, seed: str) -> Options:
    """Returns the right option among the wrong ones, in an order set by `seed` and the texts."""
    texts = [right]
    for column in wrong_columns(record):
        value = record.structure(column) if fold(column).endswith("s") else record.get(column)
        items = value if isinstance(value, list) else [value]
        texts += [record.as_text(column, item).strip() for item in items]
    texts.sort(key=lambda text: hashlib.sha256(f"{seed}\n{text}".encode()).digest())
    return Options(tuple(texts), tuple(LETTERS[: len(texts)]), wrong_columns(record))


def options_in(question: str) -> Options | None:
    """Returns the lettered options that a question lists, if it lists any."""
    texts = _marked(question, LETTERS) if "A" in question and "B" in question else []
    if not texts or not all(texts):
        return None
    # An instruction may follow the last option.
    end = "\n\n" if any("\n" in text for text in texts[:-1]) else "\n"
    texts[-1] = texts[-1].partition(end)[0].strip()
    return Options(tuple(texts), tuple(LETTERS[: len(texts)]), (), lettered=True)


def listed_under(question: str, options: Options) -> str:
    """Returns the question followed by its options, unless it lists them already."""
    pairs = list(zip(LETTERS, options.texts, strict=False))
    patterns = (rf"\b{letter}[.):]\s*{re.escape(text)}" for letter, text in pairs)
    if not options.fields or all(re.search(pattern, question) for pattern in patterns):
        return question
    return question + "".join(f"\n{letter}. {text}" for letter, text in pairs)


def _options_in_field(record: Record, field: str) -> Options:
    """Returns the options in a list, an object, or a text such as "A) 6 B) 9"."""
    value = record.structure(field)
    if isinstance(value, str):
        texts = _marked(value, LETTERS) or _marked(value, LETTERS.lower())
        return _checked(record, texts, None, (field,))._replace(lettered=True)
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        # Parquet gives every item the keys of all, with nulls in them.
        pairs = [pair for item in value for pair in item.items() if pair[1] is not None]
        if len(pairs) == len(value) == len(dict(pairs)):  # It is like [{"A": "6"}, {"B": "9"}].
            value = dict(pairs)
        elif "text" in value[0]:
            value = {key: [item.get(key) for item in value] for key in ("text", "label")}
        else:
            paths = " or ".join(f"choices={field}.*.{key}" for key in value[0])
            raise record.error(field, f"holds objects. Name their text with the mapping {paths}")
    if not isinstance(value, dict):
        return _checked(record, value, None, (field,))
    if "text" in value:
        return _checked(record, value["text"], value.get("label"), (field,))
    labels = [label for label, text in value.items() if text is not None]
    if all(len(label) == 1 for label in labels):
        labels.sort()
    return _checked(record, [value[label] for label in labels], labels, (field,))


@functools.lru_cache(maxsize=256)
def _series(keys: tuple[str, ...]) -> tuple[str, ...]:
    """Returns those of `keys` that are a series of options' columns, in order."""
    for stem, marks in itertools.product(_STEMS, _SERIES):
        by_mark = {fold(key).removeprefix(stem): key for key in keys if fold(key).startswith(stem)}
        series = tuple(by_mark[mark] for mark in itertools.takewhile(by_mark.__contains__, marks))
        if len(series) > 1 and (stem or marks[0] == "a"):
            return series
    return ()


def _marked(text: str, letters: str) -> list[str]:
    """Returns the texts after the marks A, B and so on. They start at the last A that has a B."""

    def marks_of(letter: str, start: int) -> list[re.Match[str]]:
        pattern = re.compile(r"(?:(?<![^\s,;:$\uff1a\uff0c])|(?=\\))" + _MARK.format(letter))
        matches = list(pattern.finditer(text, start))
        # "vitamin B." inside an option is no mark, if there is one that starts a line.
        return [m for m in matches if text[m.start() - 1 : m.start()] in ("\n", "")] or matches

    for first in reversed(marks_of(letters[0], 0)[-5:]):
        marks = [first]
        for letter in letters[1:]:
            if not (following := marks_of(letter, marks[-1].end())):
                break
            marks.append(following[0])
        if len(marks) > 1:
            ends = [*(mark.start() for mark in marks[1:]), len(text)]
            return [_tidy(text[mark.end() : end]) for mark, end in zip(marks, ends, strict=True)]
    return []


def _tidy(option: str) -> str:
    """Strips what parts an option from the next, and the end of a formula that holds them all."""
    option = re.sub(r"^\\ |\\q?quad$", "", option.strip(" \t\n,;")).strip()
    return option.removesuffix("$") if option.count("$") == 1 else option


def _checked(record: Record, value: Any, labels: Any, fields: tuple[str, ...]) -> Options:
    """Returns a list of texts as options, without any letters before them."""
    if not isinstance(value, list) or not 2 <= len(value) <= len(LETTERS):
        raise record.error(fields[0], f"must be a list of 2 to {len(LETTERS)} options")
    texts = [record.as_text(fields[0], option).strip() for option in value]
    marks = [re.match(_MARK.format(LETTERS[i]) + r"\s*", text) for i, text in enumerate(texts)]
    if all(marks):
        texts = [mark.string[mark.end() :] for mark in marks if mark]
    if not isinstance(labels, list) or len(labels) != len(texts) or None in labels:
        labels = LETTERS[: len(texts)]
    return Options(tuple(texts), tuple(str(label).upper() for label in labels), fields, all(marks))
