"""Reads a set of tasks from a file, the Hugging Face hub or tensorflow-datasets."""

import dataclasses
import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Mapping

from jaxagents.data.layouts import OTHER_MARKS, QUESTION, USUAL_NAMES, questions_in, to_task
from jaxagents.data.sources import read_records
from jaxagents.scorers.table import SCORERS, scorer_for
from jaxagents.types.errors import UserError, unknown
from jaxagents.types.tree import Task

FIELD_ROLES = (*USUAL_NAMES, "info")


def read_tasks(source: str, fields: Mapping[str, str] | None = None) -> list[Task]:
    """Every task of `source`: a path, `hf:OWNER/NAME[/CONFIG]:SPLIT` or `tfds:NAME[:SPLIT]`.

    `fields` maps any of `FIELD_ROLES` to the field that holds it, where the usual names do not
    fit. An empty name means that there is none; `info` lists, with commas, what the team may see.
    """
    source, fields = os.fspath(source), dict(fields or {})
    for role in fields:
        if role not in FIELD_ROLES:
            raise unknown("key of the field mapping", role, FIELD_ROLES)
    expected = [fields["question"]] if fields.get("question") else [*QUESTION, *OTHER_MARKS]
    usual = [name for names in USUAL_NAMES.values() for name in names]

    tasks = []
    for nested in read_records(source, expected, [*filter(None, fields.values()), *usual]):
        for record in questions_in(nested):
            task = to_task(record, fields)
            scorer = scorer_for(task)
            if scorer is not None and scorer not in list(SCORERS):
                raise record.error("scorer", f"must be one of {', '.join(SCORERS)}")
            needed = {"choice": "choices", "game24": "numbers"}.get(scorer or "")
            if needed and needed not in task.info:
                raise record.error("scorer", f"is {scorer!r}, but the task has no {needed}")
            tasks.append(task)
    if not tasks:
        raise UserError(f"{source} holds no tasks.")
    return _with_distinct_ids(tasks)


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
