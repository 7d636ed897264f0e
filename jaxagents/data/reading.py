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

from jaxagents.data import choices, decimal_marks
from jaxagents.data.files import open_data, text_chunks
from jaxagents.data.layouts import OTHER_MARKS, USUAL_NAMES, questions_in, read_row
from jaxagents.data.looks import Look, scorers_by_look
from jaxagents.data.ranges import bounds, without_range
from jaxagents.data.row import Row
from jaxagents.data.sources import read_records
from jaxagents.data.summary import Reading, field_notes
from jaxagents.scorers.table import NEEDS, SCORERS, scorer_for
from jaxagents.types.errors import UserError, unknown
from jaxagents.types.tree import Task

FIELD_KEYS = (*USUAL_NAMES, "info", "answer_form", "decimal_mark")
MAX_SKIPPED = 0.05
# So many rows, from the first of a kind, decide how that kind is scored. They are read under any
# limit, which therefore changes no task's scorer.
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
    mark = fields.pop("decimal_mark", "")
    if mark and mark not in decimal_marks.MARKS:
        raise unknown("decimal_mark", mark, decimal_marks.MARKS)

    with closing(_rows(source, fields)) as stream:
        rows, damage = _head(stream, limit)
        usable = [row for row in rows if isinstance(row, Row)]
        if not usable:
            raise damage or UserError(str(rows[0]) if rows else f"{source} holds no tasks.")
        if pooled and any(row.task.passages for row in usable):
            limit = 0
        # Damage past the limit is in no task that was asked for.
        if not 0 < limit <= len(usable) or _is_in_doubt(usable, form, mark):
            if damage:
                raise damage
            rows += stream
    return _settled(source, rows, form, mark, limit)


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
        for row in itertools.islice(stream, _SAMPLE + math.ceil(limit / (1 - MAX_SKIPPED))):
            rows.append(row)
    except UserError as damage:
        return rows, damage
    return rows, None


def _forms(rows: Sequence[Row], stated: str) -> tuple[list[str], choices.Pick | None]:
    """How the file's gold names an option, and a row for which that is still in doubt."""
    picks = [row.pick for row in rows if row.pick]
    forms = [stated] if stated else choices.likeliest_forms(picks)
    return forms, choices.first_unsettled(picks, forms)


def _is_in_doubt(rows: Sequence[Row], form: str, mark: str) -> bool:
    """Returns whether these rows leave open how the file names an option or writes a decimal."""
    try:
        mark = mark or decimal_marks.decimal_mark(rows)
    except UserError:
        return True
    return bool(_forms(rows, form)[1])


def _scorers_by_kind(rows: Sequence[Row | UserError]) -> dict[tuple[str, ...], dict[Look, str]]:
    starts: dict[tuple[str, ...], int] = {}
    samples: dict[tuple[str, ...], list[Look]] = {}
    for position, row in enumerate(rows):
        if (
            isinstance(row, Row)
            and row.look
            and position < starts.setdefault(row.kind, position) + _SAMPLE
        ):
            samples.setdefault(row.kind, []).append(row.look)
    return {kind: scorers_by_look(sample) for kind, sample in samples.items()}


def _settled(
    source: str, rows: Sequence[Row | UserError], form: str, mark: str, limit: int
) -> Reading:
    usable = [row for row in rows if isinstance(row, Row)]
    forms, doubt = _forms(usable, form)
    if doubt:
        raise choices.unsettled_error(doubt, forms)
    has_commas = (mark or decimal_marks.decimal_mark(usable)) == decimal_marks.COMMA
    scorers = _scorers_by_kind(rows)
    kept: list[Row] = []
    skipped: list[str] = []
    for row in rows:
        if limit and len(kept) == limit:
            break
        try:
            if isinstance(row, UserError):
                raise row
            if has_commas:
                decimal_marks.read_with_commas(row)
            row.task = _with_scorer(
                row, forms, scorers[row.kind].get(row.look) if row.look else None
            )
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
    for row in kept:
        if row.look and not scorer_for(row.task) and Look.PLAIN in scorers[row.kind]:
            notes.append(
                f"{row.where}: the gold {row.task.answers[0][:60]!r} is text among numbers."
            )
            break
    if has_commas:
        notes.append("The gold has decimal commas.")
    tasks = _with_distinct_ids(row.task for row in kept)
    whole = not limit or len(kept) < limit or len(kept) + len(skipped) == len(rows)
    return Reading(source, tasks, [row.where for row in kept], skipped, whole, notes)


def _with_scorer(row: Row, forms: Sequence[str], by_look: str | None) -> Task:
    task, answers = row.task, row.as_written
    scorer = scorer_for(task) or by_look
    if row.pick:
        answers, scorer = (choices.right_option(row.pick, forms),), "choice"
    elif row.look and scorer in ("math", "code"):
        if scorer == "code":
            answers = answers or task.answers
        if not answers:
            raise UserError(f"{row.where}: field 'solution' has no final answer in a box.")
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
