"""Reads the gold answers of an open question, in the many forms that data sets give them."""

import re
from typing import Any

from jaxagents.data.formats.record import Record, fold, is_blank
from jaxagents.data.tasks.chats import makes_calls
from jaxagents.data.tasks.looks import Look, is_latex, look_of
from jaxagents.data.tasks.row import Row
from jaxagents.scorers.final_answer import last_boxes
from jaxagents.scorers.numbers import POINT_NUMBER
from jaxagents.scorers.table import STRUCTURED

ANSWERS = (
    *("golden_answers", "answers", "answer", "possible_answers", "answers_objects"),
    *("gold_answers", "gold_answer", "final_answer", "correct_answer", "expected_answer"),
    *("answer_key", "reward_model.ground_truth", "ground_truth", "ground_truth_answer", "gold"),
    *("target", "label", "correct", "reference_answer", "reference", "references", "solution"),
)
_SEPARATOR = "<|answer_split|>"
# An answer object of SQuAD, TriviaQA, verl, TRL or DROP keeps its texts under these keys.
_TEXT_KEYS = ("text", "value", "content", "aliases", "target", "answer", "spans", "number")
# Beside other keys, these are one part of a puzzle, as Countdown's target is.
_TEXT_IF_ALONE = {"target", "answer", "number"}
_CALL_KEYS = {"name", "function", "tool", "action", "arguments"}
_WORKED_ANSWER = re.compile(r"(?:^|\s)####\s*(-?[\d.,/]+)\s*(?:The answer is:? ?\S+\s*)?$")
_WITH_UNIT = re.compile(r"^([-$\d.,/ ]*\d%?) \([^\d()]+\)$")
# Spreadsheets may show -8 as (8) or as 8-. With a comma before other than 3 digits it is a pair.
_AS_IN_ACCOUNTS = re.compile(rf"\(\$?{POINT_NUMBER}\)|[\d.,]+-")
_FAILED_FORMULA = re.compile(r"#[A-Z/0]+[!?]|#N/A")
_MAX_ANSWER_CHARS = 300


def read_answers(record: Record, field: str) -> tuple[str, ...]:
    """Returns the distinct answers in a field, each as text."""
    return tuple(dict.fromkeys(_texts(record, field, record.structure(field))))


def add_answers(row: Row, record: Record, field: str) -> None:
    """Fills in a row's gold from `field`, with what the whole file needs to choose its scorer."""
    row.used["answers"] = (field,)
    if _is_structured(value := record.structure(field)):
        row.gold = {field.rpartition(".")[2]: value, STRUCTURED: field}
        return
    if not (answers := read_answers(record, field)):
        # SQuAD 2 marks a question that has no answer, which the empty reply matches.
        if record.get("is_impossible") is True or record.get(f"{field}.text") == []:
            row.answers = ("",)
            return
        # MATH's copies may leave the answer blank, and box it in the solution.
        answers = (str(record.get("solution")),)
        if not last_boxes(answers[0])[0]:
            raise record.error(field, "is empty")
    row.has_latex = is_latex(answers)
    if len(answers) == 1 and _add_final_answer(row, answers[0]):
        return

    row.answers = tuple(dict.fromkeys(answers + read_answers(record, "answer_aliases")))
    row.as_written = _as_written(record, field, row.answers)
    # Whether [1990, 1991] is two years or an interval is for the other rows to tell.
    may_be_interval = isinstance(value, list) and len(row.answers) > len(row.as_written)
    row.look = Look.TEXT if may_be_interval else look_of(row.answers)
    # A number that JSON or Parquet stores as a number has no decimal mark.
    first = value[0] if isinstance(value, list) else value
    if len(row.answers) == 1 and isinstance(first, str | dict):
        row.quantity = row.answers[0]
    if record.delimiter and _FAILED_FORMULA.fullmatch(row.quantity):
        raise record.error(field, f"is {row.quantity}, the error of a spreadsheet's formula")
    if record.delimiter and _AS_IN_ACCOUNTS.fullmatch(row.quantity):
        raise record.error(field, f"is {row.quantity!r}. If that is negative, write - before it")


def _add_final_answer(row: Row, solution: str) -> bool:
    """Makes a row's gold what a worked solution comes to. It returns False for any other text."""
    if worked := _WORKED_ANSWER.search(solution[-200:]):
        row.quantity = final = worked[1]
        if re.fullmatch(f"-?{POINT_NUMBER}", final):
            final = final.replace(",", "")
    elif boxes := last_boxes(solution)[0]:
        row.quantity = final = boxes[-1]
    else:
        return False
    row.answers = row.as_written = (final,)
    row.look = Look.MATHS
    return True


def _as_written(record: Record, field: str, answers: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the answers as maths: with no unit, and with a text such as "[0, 1]" kept whole."""
    written = record.get(field)
    parsed = record.structure(field)
    if isinstance(written, str) and isinstance(parsed, list) and set(map(type, parsed)) - {str}:
        return (written.strip(),)
    if field == "solution" and len(answers[0]) > _MAX_ANSWER_CHARS:
        return ()  # It is a proof.
    return tuple(_WITH_UNIT.sub(r"\1", answer) for answer in answers)


def _is_structured(value: Any) -> bool:
    """Returns whether gold is an object for a reward to interpret, and not a wrapper of texts."""
    if isinstance(value, list):
        return any(map(_is_structured, value))
    if not isinstance(value, dict):
        return False
    keys = set(map(fold, value))
    # Parquet gives every row of a mixed set the keys of all.
    filled = {fold(key): item for key, item in value.items() if not is_blank(item)}
    # Beside a tool's name, `text` or `value` is an argument and not the answer.
    if makes_calls(Record("", value)) or (filled.keys() & _CALL_KEYS and "role" not in keys):
        return True
    if keys & (set(_TEXT_KEYS) - _TEXT_IF_ALONE):
        return False
    return not filled.keys() <= _TEXT_IF_ALONE or _is_structured(list(filled.values()))


def _texts(record: Record, field: str, value: Any) -> list[str]:
    if is_blank(value):
        return []
    if isinstance(value, bool):
        return ["yes", "true"] if value else ["no", "false"]
    if isinstance(value, list):
        return [text for item in value for text in _texts(record, field, item)]
    if not isinstance(value, dict):
        return list(filter(None, map(str.strip, record.as_text(field, value).split(_SEPARATOR))))
    inner = Record(f"{record.where}, in {field!r}", value)
    if not inner.present(_TEXT_KEYS):
        raise inner.missing("text")
    date = [inner.text(f"date.{part}") for part in ("day", "month", "year")]  # DROP has these.
    return _texts(record, field, [*map(inner.get, _TEXT_KEYS), " ".join(filter(None, date))])
