"""Reads a set of tasks from a file, the Hugging Face hub or tensorflow-datasets."""

import dataclasses
import hashlib
import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from jaxagents.data import choices
from jaxagents.data.files import open_data, text_chunks
from jaxagents.data.layouts import OTHER_MARKS, USUAL_NAMES, questions_in, read_row
from jaxagents.data.maths_gold import Look, maths_looks
from jaxagents.data.ranges import bounds, without_range
from jaxagents.data.row import Row
from jaxagents.data.sources import read_records
from jaxagents.data.summary import Reading, field_notes
from jaxagents.scorers.table import NEEDS, SCORERS, scorer_for
from jaxagents.types.errors import UserError, unknown
from jaxagents.types.tree import Task

FIELD_KEYS = (*USUAL_NAMES, "info", "answer_form")
MAX_SKIPPED = 0.05
# So many rows decide whether a file is maths. They are read under any limit, which therefore
# changes no task.
_SAMPLE = 200


def read_tasks(source: str, fields: Mapping[str, str] | None = None) -> list[Task]:
    return read_source(source, fields).tasks


def read_questions(source: str, fields: Mapping[str, str]) -> list[Task]:
    """Tasks that need no answers. A `.txt` file has a question on each line."""
    if not source.lower().endswith(".txt"):
        return read_tasks(source, {**fields, "answers": ""})
    with open_data(Path(source).expanduser(), source) as stream:
        lines = re.split(r"\r\n?|\n", "".join(text_chunks(stream, source)))
    if tasks := [Task(q.strip(), id=str(n)) for n, q in enumerate(lines, 1) if q.strip()]:
        return tasks
    raise UserError(f"{source} holds no questions.")


def read_source(
    source: str, fields: Mapping[str, str] | None = None, limit: int = 0, *, pooled: bool = False
) -> Reading:
    """The tasks of a path, `hf:OWNER/NAME[/CONFIG]:SPLIT` or `tfds:NAME[:SPLIT]`.

    A range after it, such as `[:80]`, keeps those tasks, each as the whole source gives it.

    Args:
        fields: Maps any of `FIELD_KEYS` to the field that holds it, where the usual names do not
            fit. An empty name means that there is none.
        limit: Reading stops after this many tasks.
        pooled: The tasks' paragraphs will be their corpus, so a file that has any is read whole.
    """
    source, fields = os.fspath(source), dict(fields or {})
    name, written = without_range(source)
    if not written:
        return _read(source, fields, limit, pooled)
    start, stop = bounds(written)
    reading = _read(name, fields, stop or (limit and start + limit), pooled and not stop)
    if (count := len(reading.tasks)) < (stop or start + 1):
        raise UserError(f"{source} is out of range: {name} holds {count:,} tasks.")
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
    for key, value in fields.items():
        if key not in FIELD_KEYS:
            raise unknown("key of the field mapping", key, FIELD_KEYS)
        if not isinstance(value, str):
            raise UserError(f"The field mapping's {key} must be text, not {value!r}.")
    form = fields.pop("answer_form", "")
    if form and form not in choices.FORMS:
        raise unknown("answer_form", form, choices.FORMS)

    with closing(_rows(source, fields)) as stream:
        rows, damage = _head(stream, limit)
        usable = [row for row in rows if isinstance(row, Row)]
        if not usable:
            raise damage or UserError(str(rows[0]) if rows else f"{source} holds no tasks.")
        if pooled and any(row.task.passages for row in usable):
            limit = 0
        # Damage past the limit is in no task that was asked for.
        if not 0 < limit <= len(usable) or _forms(usable, form)[1]:
            if damage:
                raise damage
            rows += stream
    return _settled(source, rows, form, limit)


def _rows(source: str, fields: Mapping[str, str]) -> Generator[Row | UserError, None, None]:
    """Each record's row, or why it is unusable. A damaged file raises."""
    question = fields.get("question")
    expected = [question] if question else [*USUAL_NAMES["question"], *OTHER_MARKS]
    usual = [name for names in USUAL_NAMES.values() for name in names]
    for nested in read_records(source, expected, [*filter(None, fields.values()), *usual]):
        for record in questions_in(nested):
            try:
                yield read_row(record, fields)
            except UserError as error:
                yield error.with_traceback(None)


def _head(
    stream: Iterator[Row | UserError], limit: int
) -> tuple[list[Row | UserError], UserError | None]:
    """The sample and enough rows for `limit` tasks, or those before the damage that is returned."""
    rows: list[Row | UserError] = []
    try:
        for row in itertools.islice(stream, max(_SAMPLE, math.ceil(limit / (1 - MAX_SKIPPED)))):
            rows.append(row)
    except UserError as damage:
        return rows, damage
    return rows, None


def _forms(rows: Sequence[Row], stated: str) -> tuple[list[str], choices.Pick | None]:
    """How the file's gold names an option, and a row for which that is still in doubt."""
    picks = [row.pick for row in rows if row.pick]
    forms = [stated] if stated else choices.likeliest_forms(picks)
    return forms, choices.first_unsettled(picks, forms)


def _settled(source: str, rows: Sequence[Row | UserError], form: str, limit: int) -> Reading:
    usable = [row for row in rows if isinstance(row, Row)]
    forms, doubt = _forms(usable, form)
    if doubt:
        raise choices.unsettled_error(doubt, forms)
    maths = maths_looks(row.look for row in usable[:_SAMPLE] if row.look)
    kept: list[Row] = []
    skipped: list[str] = []
    for row in rows:
        if limit and len(kept) == limit:
            break
        try:
            if isinstance(row, UserError):
                raise row
            row.task = _with_scorer(row, forms, maths)
            kept.append(row)
        except UserError as error:
            skipped.append(str(error))
    if len(skipped) > MAX_SKIPPED * len(rows):
        raise UserError(
            f"{skipped[0]} Rows that cannot be used: {len(skipped):,} of "
            f"{len(kept) + len(skipped):,}. At most {MAX_SKIPPED:.0%} are skipped."
        )
    for row in kept:
        _check_scorer(row)
    notes = field_notes(kept)
    if any(row.pick for row in kept):
        notes.append(f"The gold is an option's {forms[0]}.")
    elif form:
        notes.append("answer_form does not apply, as no task has options.")
    tasks = _with_distinct_ids(row.task for row in kept)
    whole = not limit or len(kept) < limit or len(kept) + len(skipped) == len(rows)
    return Reading(source, tasks, [row.where for row in kept], skipped, whole, notes)


def _with_scorer(row: Row, forms: Sequence[str], maths: set[Look]) -> Task:
    task, answers = row.task, row.as_maths
    if row.pick:
        answers, scorer = (choices.right_option(row.pick, forms),), "choice"
    elif row.look in maths and scorer_for(task) in (None, "math"):
        if not answers:
            raise UserError(f"{row.where}: field 'solution' has no final answer in a box.")
        scorer = "math"
    else:
        return task
    gold = {**task.gold, "scorer": scorer_for(task) or scorer}
    return dataclasses.replace(task, answers=answers, gold=gold)


def _check_scorer(row: Row) -> None:
    scorer, problem = scorer_for(row.task), f"{row.where}: field 'scorer'"
    if scorer is not None and scorer not in SCORERS:
        raise UserError(f"{problem} must be one of {', '.join(SCORERS)}.")
    if scorer in NEEDS and NEEDS[scorer] not in row.task.info:
        raise UserError(f"{problem} is {scorer!r}, but the task has no {NEEDS[scorer]}.")


def _with_distinct_ids(tasks: Iterable[Task]) -> list[Task]:
    """A missing id comes from the question, so it survives reordering and a change of format."""
    repeats: Counter[str] = Counter()
    named: dict[str, Task] = {}
    for task in tasks:
        name = base = task.id or hashlib.sha256(task.question.encode()).hexdigest()[:16]
        while name in named:
            repeats[base] += 1
            name = f"{base}#{repeats[base] + 1}"
        named[name] = task if name == task.id else dataclasses.replace(task, id=name)
    return list(named.values())
