"""Multiple choice: reading a record's options, and telling which one a reply picks."""

import dataclasses
import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS
from typing import Any

from jaxagents.tasks.record import Record
from jaxagents.tree import Task

CHOICES = ("choices", "options")
ANSWER_INDEX = ("answer_idx", "answer_index")

_STATED = re.compile(r"(?i:\banswer\b(?:\s+is)?|\bchoose\b)[\s:*]*|\\boxed\{(?:\\text\{)?")
_LABEL = re.compile(
    r"(?i:(?:option|choice)\s+)?[(\[]?([A-Z](?=[.):\]*},]|\s+[-(]|[ \t]*(?:\n|$))|[a-z](?=\W*$))"
)


def with_choices(task: Task, record: Record, field: str, answer_field: str | None) -> Task:
    """The task with its options in `info`, lettered from A, and the right one's text as answer."""
    labels, options = _options(record, field)
    question = task.question
    listed = all(
        re.search(rf"\b{letter}[.):]\s*{re.escape(option)}", question)
        for letter, option in zip(LETTERS, options, strict=False)
    )
    if not listed:
        question += "".join(f"\n{LETTERS[i]}. {option}" for i, option in enumerate(options))
    task = dataclasses.replace(task, question=question, info={"choices": options})
    if answer_field is None:
        return task
    answer = options[_right_option(record, answer_field, labels, options)]
    return dataclasses.replace(task, answers=(answer,), gold={"scorer": "choice"})


def _options(record: Record, field: str) -> tuple[list[str], tuple[str, ...]]:
    value, labels = record.structure(field), None
    if isinstance(value, dict) and "text" in value:
        value, labels = value["text"], value.get("label")
    elif isinstance(value, dict):
        value, labels = list(value.values()), list(value)
    elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value, labels = [item.get("text") for item in value], [item.get("label") for item in value]
    if not isinstance(value, list) or not 2 <= len(value) <= len(LETTERS):
        raise record.error(field, f"must be a list of 2 to {len(LETTERS)} options")
    options = [record.as_text(field, option).strip() for option in value]
    marks = [re.match(rf"\(?{LETTERS[i]}[.):]\s*", option) for i, option in enumerate(options)]
    if all(marks):
        options = [mark.string[mark.end() :] for mark in marks if mark]
    if not isinstance(labels, list) or len(labels) != len(options) or None in labels:
        labels = list(LETTERS[: len(options)])
    return [str(label).upper() for label in labels], tuple(options)


def _right_option(record: Record, field: str, labels: list[str], options: Sequence[str]) -> int:
    meanings = _meanings(record, field, labels, options)
    if len(meanings) != 1 and (index := record.first(ANSWER_INDEX)):
        by_index = _meanings(record, index, labels, [])
        meanings = meanings & by_index if meanings else by_index
    if len({options[index] for index in meanings}) == 1:
        return min(meanings)
    shown = repr(record.get(field))[:60]
    if meanings:
        raise record.error(field, f"is ambiguous: {shown} is one option's label and another's text")
    raise record.error(
        field, f"is {shown}, which is not an option's text, letter or integer index from 0"
    )


def _meanings(record: Record, field: str, labels: list[str], options: Sequence[str]) -> set[int]:
    value: Any = record.get(field)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if type(value) is int and 0 <= value < len(labels) and not labels[0].isdigit():
        return {value}
    text = record.as_text(field, value).strip()
    meanings = {i for i, label in enumerate(labels) if text.strip("().").upper() == label}
    for index, option in enumerate(options):
        if re.fullmatch(rf"(\(?{LETTERS[index]}[.):]\s*)?{re.escape(option)}", text):
            meanings.add(index)
    return meanings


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
