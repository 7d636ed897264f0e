"""The gold answers of a record, in the many forms that data sets give them."""

from typing import Any

from jaxagents.data.chats import makes_calls
from jaxagents.data.record import Record, fold, is_blank

ANSWERS = (
    *("golden_answers", "answers", "answer", "possible_answers", "answers_objects"),
    *("gold_answers", "gold_answer", "final_answer", "correct_answer", "expected_answer"),
    *("answer_key", "reward_model.ground_truth", "ground_truth", "ground_truth_answer", "gold"),
    *("target", "label", "correct", "reference_answer", "reference", "references", "solution"),
)
_SEPARATOR = "<|answer_split|>"
# What an answer object of SQuAD, TriviaQA, verl, TRL or DROP keeps its texts under.
_INNER = ("text", "value", "content", "aliases", "target", "answer", "spans", "number")
# Beside other keys, these are one part of a puzzle, as Countdown's target is.
_ALONE = {"target", "answer", "number"}
_CALL_KEYS = {"name", "function", "tool", "action", "arguments"}


def read_answers(record: Record, field: str) -> tuple[str, ...]:
    """The distinct answers in a field."""
    return tuple(dict.fromkeys(_texts(record, field, record.structure(field))))


def is_structured(value: Any) -> bool:
    """Whether gold is an object for a reward to interpret, and not a wrapper of texts."""
    if isinstance(value, list):
        return any(map(is_structured, value))
    if not isinstance(value, dict):
        return False
    keys = set(map(fold, value))
    # Parquet gives every row of a mixed set the keys of all.
    filled = {fold(key): item for key, item in value.items() if not is_blank(item)}
    # Beside a tool's name, `text` or `value` is an argument and not the answer.
    if makes_calls(Record("", value)) or (filled.keys() & _CALL_KEYS and "role" not in keys):
        return True
    if keys & (set(_INNER) - _ALONE):
        return False
    return not filled.keys() <= _ALONE or is_structured(list(filled.values()))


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
    if not any(map(inner.has, _INNER)):
        raise inner.missing("text")
    texts = [text for name in _INNER for text in _texts(record, field, inner.get(name))]
    date = " ".join(filter(None, (inner.text(f"date.{x}") for x in ("day", "month", "year"))))
    return [*texts, date] if date else texts
