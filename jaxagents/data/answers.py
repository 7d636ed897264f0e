"""The gold answers of a record, in the many forms that data sets give them."""

from typing import Any

from jaxagents.data.record import Record, is_blank

ANSWERS = (
    "golden_answers",
    "answers",
    "answer",
    "possible_answers",
    "answers_objects",
    "gold_answers",
    "gold_answer",
    "final_answer",
    "correct_answer",
    "expected_answer",
    "answer_key",
    "reward_model.ground_truth",
    "ground_truth",
    "gold",
    "target",
    "label",
)
# What an answer object of SQuAD, TriviaQA, verl or DROP keeps its texts under.
_INNER = ("text", "value", "aliases", "target", "answer", "spans", "number")


def read_answers(record: Record, field: str, *, verbatim: bool = False) -> tuple[str, ...]:
    """The distinct answers in a field. `verbatim` keeps "[0, 1]" whole, as it may be maths."""
    value = record.structure(field)
    is_texts = isinstance(value, list) and all(isinstance(item, str) for item in value)
    if verbatim and not is_texts:
        value = record.get(field)
    return tuple(dict.fromkeys(_texts(record, field, value)))


def _texts(record: Record, field: str, value: Any) -> list[str]:
    if is_blank(value):
        return []
    if isinstance(value, bool):
        return ["yes", "true"] if value else ["no", "false"]
    if isinstance(value, list):
        return [text for item in value for text in _texts(record, field, item)]
    if not isinstance(value, dict):
        return [record.as_text(field, value).strip()]
    inner = Record(f"{record.where}, in {field!r}", value)
    if not any(map(inner.has, _INNER)):
        raise inner.missing("text")
    texts = [text for name in _INNER for text in _texts(record, field, inner.get(name))]
    date = " ".join(filter(None, (inner.text(f"date.{x}") for x in ("day", "month", "year"))))
    return [*texts, date] if date else texts
