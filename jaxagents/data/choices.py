"""Reads a record's multiple-choice options, and which of them is right."""

import dataclasses
import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS
from typing import Any

from jaxagents.data.record import Record
from jaxagents.types.tree import Task

CHOICES = ("choices", "options")
ANSWER_INDEX = ("answer_idx", "answer_index")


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
