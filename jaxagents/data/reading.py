"""Reads a set of tasks from a file, the Hugging Face hub or tensorflow-datasets."""

import dataclasses
import itertools
import math
import os
from collections.abc import Generator, Mapping
from contextlib import closing
from pathlib import Path

from jaxagents.data.formats.files import open_data, text_chunks
from jaxagents.data.formats.sources import read_records
from jaxagents.data.ranges import bounds, require_in_range, without_range
from jaxagents.data.tasks.layouts import OTHER_MARKS, USUAL_NAMES, questions_in, read_row
from jaxagents.data.tasks.row import Row
from jaxagents.data.tasks.whole_file import MAX_SKIPPED, SAMPLE, Conventions, Reading, settle
from jaxagents.types.errors import UserError, unknown
from jaxagents.types.tree import Task

FIELD_KEYS = (*USUAL_NAMES, "info", "answer_form", "decimal_mark")


def read_tasks(source: str, fields: Mapping[str, str] | None = None) -> list[Task]:
    """Returns all the tasks of a source. The arguments are those of `read_source`."""
    return read_source(source, fields).tasks


def read_questions(source: str, fields: Mapping[str, str]) -> list[Task]:
    """Returns tasks that need no answers. A `.txt` file has a question on each line."""
    if not source.lower().endswith(".txt"):
        return read_tasks(source, {**fields, "answers": ""})
    with open_data(Path(source).expanduser(), source) as stream:
        lines = map(str.strip, "".join(text_chunks(stream, source)).split("\n"))
    if tasks := [Task(line, id=str(number)) for number, line in enumerate(lines, 1) if line]:
        return tasks
    raise UserError(f"{source} holds no questions.")


def read_source(
    source: str, fields: Mapping[str, str] | None = None, limit: int = 0, *, pooled: bool = False
) -> Reading:
    """Returns the tasks of a source, with an account of how they were read.

    Args:
        source: This is a path, `hf:OWNER/NAME[/CONFIG]:SPLIT` or `tfds:NAME[:SPLIT]`. A range after
            it, such as `[:80]`, keeps those tasks, each as the whole source gives it.
        fields: This maps any of `FIELD_KEYS` to the field that holds it, where the usual names do
            not fit. An empty name means that there is no such field.
        limit: Reading stops after this many tasks. 0 is no limit.
        pooled: The tasks' paragraphs will be their corpus, so a file that has any is read whole.
    """
    source = os.fspath(source)
    name, written_range = without_range(source)
    if not written_range:
        return _read(source, dict(fields or {}), limit, pooled)
    start, stop = bounds(written_range)
    needed = stop or (start + limit if limit else 0)
    reading = _read(name, dict(fields or {}), needed, pooled and not stop)
    count = len(reading.tasks)
    require_in_range(source, count)
    if limit and not (pooled and any(task.passages for task in reading.tasks)):
        count = min(count, start + limit)
    return dataclasses.replace(
        reading,
        source=source,
        tasks=reading.tasks[start:count],
        places=reading.places[start:count],
        whole=count == stop if stop else reading.whole,
    )


def _read(source: str, fields: dict[str, str], limit: int, pooled: bool) -> Reading:
    """Reads a source that has no range. It reads past `limit` as far as its conventions need."""
    for key, value in fields.items():
        if key not in FIELD_KEYS:
            raise unknown("key of the field mapping", key, FIELD_KEYS)
        if not isinstance(value, str):
            raise UserError(f"The field mapping's {key} must be text, not {value!r}.")
    conventions = Conventions(fields.pop("answer_form", ""), fields.pop("decimal_mark", ""))
    rows: list[Row] = []

    def is_corpus() -> bool:
        return pooled and any(row.passages for row in rows)

    def has_enough() -> bool:
        usable = sum(not row.problem for row in rows)
        return 0 < limit <= usable and not is_corpus() and conventions.are_settled_by(rows)

    with closing(_rows(source, fields)) as stream:
        try:
            rows.extend(itertools.islice(stream, SAMPLE + math.ceil(limit / (1 - MAX_SKIPPED))))
            if all(row.problem for row in rows):
                raise UserError(rows[0].problem if rows else f"{source} holds no tasks.")
            if not has_enough():
                rows.extend(stream)
        except UserError:
            # Damage past the limit is in no task that was asked for.
            if not has_enough():
                raise
    return settle(source, rows, conventions, 0 if is_corpus() else limit)


def _rows(source: str, fields: Mapping[str, str]) -> Generator[Row, None, None]:
    """Yields a row for each question, usable or not. It raises if the file is damaged."""
    question = fields.get("question")
    expected = [question] if question else [*USUAL_NAMES["question"], *OTHER_MARKS]
    usual = [name for names in USUAL_NAMES.values() for name in names]
    for nested in read_records(source, expected, [*filter(None, fields.values()), *usual]):
        for record in questions_in(nested):
            try:
                yield read_row(record, fields)
            except UserError as error:
                yield Row(record.where, problem=str(error))
