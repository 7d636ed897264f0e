"""Turns a file's rows into tasks, by deciding what only the rows together can tell.

That is how the gold names an option, which decimal mark it has, and which scorer each row gets.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jaxagents.data.tasks.decimal_marks import COMMA, MARKS, decimal_mark, read_with_commas
from jaxagents.data.tasks.looks import Look, scorers_by_look
from jaxagents.data.tasks.right_option import FORMS, answer_forms, right_option
from jaxagents.data.tasks.row import Row
from jaxagents.scorers.table import NEEDS, SCORERS
from jaxagents.types.errors import UserError, unknown
from jaxagents.types.tree import Task

MAX_SKIPPED = 0.05
"""At most this share of a file's rows may be unusable."""
SAMPLE = 200
"""So many rows, from the first of a kind, decide how that kind is scored.

They are read under any limit, which therefore changes no task's scorer.
"""
_SKIPS_NAMED = 5
# A summary lists the keys in this order.
_KEYS = (
    *("question", "answers", "choices", "messages", "tests"),
    *("passages", "evidence", "info", "kind", "id"),
)


@dataclass(frozen=True)
class Reading:
    """Holds the tasks of a source, and an account of how they were read."""

    source: str
    tasks: list[Task]
    places: list[str]
    """These are the file and the line of each task."""
    skipped: list[str]
    """These say why each unusable row was left out."""
    whole: bool
    """This is False if reading stopped at a limit."""
    notes: list[str]

    def summary(self, scorers: Iterable[str]) -> str:
        """Returns the account that the commands print. `scorers` names each task's scorer."""
        counts = Counter(scorers).most_common()
        named = [name if len(counts) == 1 else f"{name} ({count:,})" for name, count in counts]
        rows = "1 row" if len(self.tasks) == 1 else f"{len(self.tasks):,} rows"
        extent = rows if self.whole else f"the first {rows}"
        lines = [f"{self.source}: read {extent}, skipped {len(self.skipped):,}."]
        lines += [f"Skipped {cause}" for cause in self.skipped[:_SKIPS_NAMED]]
        if len(self.skipped) > _SKIPS_NAMED:
            lines.append(f"Skipped {len(self.skipped) - _SKIPS_NAMED:,} more.")
        return "\n  ".join([*lines, *self.notes, f"Scorer: {', '.join(named)}."])


@dataclass(frozen=True)
class Conventions:
    """Holds what the user has stated of how a file writes its gold. Empty means not stated."""

    answer_form: str
    decimal_mark: str

    def __post_init__(self) -> None:
        for key, allowed in (("answer_form", FORMS), ("decimal_mark", MARKS)):
            if (value := getattr(self, key)) and value not in allowed:
                raise unknown(key, value, allowed)

    def of(self, rows: Sequence[Row]) -> tuple[list[str], str]:
        """Returns the rows' answer forms and decimal mark. It raises if either is in doubt."""
        forms = answer_forms([row.pick for row in rows if row.pick], self.answer_form)
        return forms, self.decimal_mark or decimal_mark([row for row in rows if not row.problem])

    def are_settled_by(self, rows: Sequence[Row]) -> bool:
        """Returns whether these rows leave no doubt, so that no more need be read."""
        try:
            return bool(self.of(rows))
        except UserError:
            return False


def settle(source: str, rows: Sequence[Row], conventions: Conventions, limit: int) -> Reading:
    """Returns the tasks of the first `limit` usable rows, or of all if `limit` is 0."""
    forms, mark = conventions.of(rows)
    scorers = _scorers_by_kind(rows)
    kept: list[Row] = []
    skipped: list[str] = []
    for row in rows:
        if limit and len(kept) == limit:
            break
        if mark == COMMA:
            read_with_commas(row)
        try:
            _set_scorer(row, forms, scorers[row.kind])
            kept.append(row)
        except UserError as error:
            skipped.append(str(error))
    if len(skipped) > MAX_SKIPPED * len(rows):
        raise UserError(
            f"{skipped[0]} Rows that cannot be used: {len(skipped):,} of "
            f"{len(kept) + len(skipped):,}. At most {MAX_SKIPPED:.0%} are skipped."
        )
    notes = _field_notes(kept)
    if any(row.pick for row in kept):
        notes.append(f"The gold is an option's {forms[0]}.")
    elif conventions.answer_form:
        notes.append("answer_form does not apply, as no task has options.")
    texts = (row for row in kept if row.look and not row.gold.get("scorer"))
    if stray := next((row for row in texts if Look.PLAIN in scorers[row.kind]), None):
        notes.append(f"{stray.where}: the gold {stray.answers[0][:60]!r} is text among numbers.")
    if mark == COMMA:
        notes.append("The gold has decimal commas.")
    whole = len(kept) + len(skipped) == len(rows)
    return Reading(source, _tasks(kept), [row.where for row in kept], skipped, whole, notes)


def _scorers_by_kind(rows: Sequence[Row]) -> dict[tuple[str, ...], dict[Look, str]]:
    starts: dict[tuple[str, ...], int] = {}
    samples = defaultdict(list)
    for position, row in enumerate(rows):
        if row.look and position < starts.setdefault(row.kind, position) + SAMPLE:
            samples[row.kind].append(row.look)
    return defaultdict(dict, {kind: scorers_by_look(sample) for kind, sample in samples.items()})


def _set_scorer(row: Row, forms: Sequence[str], by_look: dict[Look, str]) -> None:
    """Gives a row its scorer, and its answers in that scorer's form. An unusable row raises."""
    if row.problem:
        raise UserError(row.problem)
    scorer = row.gold.get("scorer")
    if row.pick:
        row.answers = (right_option(row.pick, forms),)
        row.gold["scorer"] = scorer or "choice"
    elif row.look and (scorer := scorer or by_look.get(row.look)) in ("math", "code"):
        if scorer == "math" and not row.as_written:
            raise UserError(f"{row.where}: field 'solution' has no final answer in a box.")
        row.answers = row.as_written or row.answers
        row.gold["scorer"] = scorer


def _tasks(rows: Sequence[Row]) -> list[Task]:
    """Returns the rows as tasks with distinct ids, and refuses a scorer that a row cannot have."""
    repeats: Counter[str] = Counter()
    tasks: dict[str, Task] = {}
    for row in rows:
        scorer = row.gold.get("scorer")
        if scorer and scorer not in SCORERS:
            raise UserError(f"{row.where}: field 'scorer' must be one of {', '.join(SCORERS)}.")
        if scorer in NEEDS and NEEDS[scorer] not in row.info:
            problem = f"is {scorer!r}, but the task has no {NEEDS[scorer]}"
            raise UserError(f"{row.where}: field 'scorer' {problem}.")
        # A missing id comes from the question, so it survives reordering and a change of format.
        task_id = base = row.id or hashlib.sha256(row.question.encode()).hexdigest()[:16]
        while task_id in tasks:
            repeats[base] += 1
            task_id = f"{base}#{repeats[base] + 1}"
        tasks[task_id] = Task(
            row.question, row.answers, task_id, row.passages, row.info, row.evidence, row.gold
        )
    return list(tasks.values())


def _field_notes(rows: Sequence[Row]) -> list[str]:
    """Returns the lines of a summary that say which fields were read, and which were not."""
    used = {key: _listed(name for row in rows for name in row.used.get(key, ())) for key in _KEYS}
    sources = "; ".join(f"{key} from {names}" for key, names in used.items() if names)
    unused = _listed(name for row in rows for name in row.unused)
    notes = [f"Fields: {sources}.", f"Unused: {unused or 'none'}."]
    if any(row.has_system_message for row in rows):
        notes.append("System messages are in task.info['messages']. Shipped teams pass them on.")
    return notes


def _listed(names: Iterable[str | None]) -> str:
    shown = [repr(name[:40]) for name in dict.fromkeys(names) if name]
    return ", ".join(shown[:20]) + (f" and {len(shown) - 20} more" if len(shown) > 20 else "")
