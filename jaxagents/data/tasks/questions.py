"""Reads a record that is a question with an answer, open or multiple-choice."""

import re

from jaxagents.data.formats.record import Record
from jaxagents.data.tasks import options
from jaxagents.data.tasks.answers import add_answers, read_answers
from jaxagents.data.tasks.chats import Chat, read_chat
from jaxagents.data.tasks.looks import Look, look_of
from jaxagents.data.tasks.paragraphs import is_one_text, read_paragraphs
from jaxagents.data.tasks.right_option import INDEX_FIELDS, LABEL, TEXT, Pick, read_pick
from jaxagents.data.tasks.row import Names, Row

_LABEL_FIELDS = ("correct_choice", "correct_option", "choice_answer", "answer_letter")
# AgentFlow's questions end in this.
_FORMAT_INSTRUCTION = "When ready, output the final answer enclosed in <answer>"


def read_question(row: Row, record: Record, names: Names) -> None:
    """Fills in a row's question, passages and gold from a record."""
    field = record.first_present(names["question"])
    if field is None or record.get(field) is None:
        raise record.missing(field or "question", record.mappings_to_try("question"))
    if numbers := _four_numbers(record, field) or _four_numbers(record, "question"):
        _add_game_of_24(row, record, names, field, numbers)
        return
    chat = read_chat(record, field)
    row.question = _question_text(record, field, chat)
    row.used["question"] = (field,)
    body = record.first(names["body"])
    if body and is_one_text(record.get(body)):
        row.question = f"{record.text(body).strip()}\n{row.question}"
        row.used["question"] = (body, field)

    # verl keeps the messages beside the bare question.
    if shown_chat := chat or read_chat(record, "prompt"):
        row.info["messages"] = shown_chat.messages
        row.has_system_message = any(turn["role"] == "system" for turn in shown_chat.messages)
        row.used["messages"] = () if chat else ("prompt",)
    passages_field = record.first(names["passages"])
    evidence_field = record.first(names["evidence"])
    row.passages, row.evidence = read_paragraphs(record, passages_field, evidence_field)
    row.used |= {"passages": (passages_field,), "evidence": (evidence_field,)}

    answer_field = record.first_present(names["answers"])
    if names["answers"] and chat and chat.reply is not None and not answer_field:
        record = Record(record.where, {**record.values, field: chat.reply})
        answer_field = field
    if names["choices"]:
        _add_options(row, record, names, answer_field)
    if names["answers"] and not row.pick:
        if answer_field is None or "choices" in row.info:
            advice = f"{record.mappings_to_try('answers')}, or answers= for none"
            raise record.missing(answer_field or "answer", advice)
        add_answers(row, record, answer_field)


def _question_text(record: Record, field: str, chat: Chat | None) -> str:
    value = chat.question if chat else record.get(field)
    if isinstance(value, dict):
        value = value.get("text", value.get("stem", value))
    if isinstance(value, list | dict):
        raise record.error(field, f"must be text{record.mappings_to_try('question', field)}")
    if not (text := record.as_text(field, value).strip()):
        raise record.error(field, "is empty")
    # The team's own prompt sets the format, and these words would end up in search queries.
    return text.partition(_FORMAT_INSTRUCTION)[0].strip() or text


def _four_numbers(record: Record, field: str) -> tuple[int, ...]:
    """Returns the numbers of a Game of 24, or none if the field holds anything else."""
    value = record.get(field)
    if isinstance(value, str) and re.fullmatch(r"\s*\[[\d\s,]{7,30}\]\s*", value):
        value = re.findall(r"\d+", value)
    if not isinstance(value, list) or len(value) != 4:
        return ()
    texts = [str(number).strip().removesuffix(".0") for number in value]
    return tuple(map(int, texts)) if all(re.fullmatch(r"\d{1,9}", text) for text in texts) else ()


def _add_game_of_24(row: Row, record: Record, names: Names, field: str, numbers: tuple) -> None:
    row.question = f"Use each of {numbers} once, with + - * / and brackets, to make 24."
    if worded := record.first(n for n in names["question"] if not _four_numbers(record, n)):
        row.question = _question_text(record, worded, read_chat(record, worded))
    if answer_field := record.first(names["answers"]):
        row.answers = read_answers(record, answer_field)
    row.info = {"numbers": numbers}
    row.gold = {"scorer": "game24"}
    row.used = {"question": (worded or field,), "answers": (answer_field,)}


def _add_options(row: Row, record: Record, names: Names, answer_field: str | None) -> None:
    """Adds the options of a multiple-choice question to a row, and its pick if it has gold."""
    candidates = names["answers"]
    if len(candidates) > 1:  # A mapping names one field, and no other may stand in for it.
        candidates = (*_LABEL_FIELDS, *candidates, *INDEX_FIELDS)
    gold_fields = [name for name in record.present(candidates) if record.get(name) is not None]
    if not gold_fields and answer_field and record.get(answer_field) is not None:
        gold_fields = [answer_field]

    choices = options.stored_options(record, names["choices"], names.get("columns"))
    if gold_fields and choices:
        row.pick = read_pick(record, gold_fields, choices)
    elif answer_field in gold_fields and options.wrong_columns(record):
        seed = record.text(record.first(names["id"])).strip() or row.question
        right = record.text(answer_field).strip()
        choices = options.shuffled(record, right, seed)
        row.pick = Pick(record.where, answer_field, right, choices, {TEXT: right})
        # A record may list them in its question as well, and that order stands.
        row.pick = _pick_in_question(row, record, gold_fields) or row.pick
    elif gold_fields and record.text("scorer").strip() in ("", "choice"):
        pick = _pick_in_question(row, record, gold_fields)
        # Gold that is a formula has other spellings, which only the scorer of maths knows.
        if pick and (LABEL in pick.meanings or look_of([pick.value]) is not Look.MATHS):
            row.pick = pick
    if row.pick:
        choices = row.pick.options
        row.used["answers"] = (row.pick.field,)
    if choices:
        row.question = options.listed_under(row.question, choices)
        row.info["choices"] = choices.texts
        row.used["choices"] = choices.fields


def _pick_in_question(row: Row, record: Record, gold_fields: list[str]) -> Pick | None:
    """Returns the gold as one of the options that the question lists, if it is one of them.

    Letters may also mark a problem's parts, which are no options.
    """
    listed = options.options_in(row.question)
    pick = read_pick(record, gold_fields, listed) if listed else None
    return pick if pick and pick.meanings else None
