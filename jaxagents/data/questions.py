"""Reads a record that is a question with an answer."""

import re
from dataclasses import replace

from jaxagents.data import options as found
from jaxagents.data.answers import is_structured, read_answers
from jaxagents.data.chats import Chat, read_chat
from jaxagents.data.choices import INDEX_FIELDS, LABEL, LABEL_FIELDS, TEXT, Pick, read_pick
from jaxagents.data.looks import Look, is_latex, look_of
from jaxagents.data.paragraphs import is_one_text, read_paragraphs
from jaxagents.data.record import Record
from jaxagents.data.row import Names, Row
from jaxagents.scorers.final_answer import last_boxes
from jaxagents.scorers.numbers import POINT_NUMBER
from jaxagents.scorers.table import STRUCTURED
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Task

_FORMAT_INSTRUCTION = "When ready, output the final answer enclosed in <answer>"
_WORKED_ANSWER = re.compile(r"(?:^|\s)####\s*(-?[\d.,/]+)\s*(?:The answer is:? ?\S+\s*)?$")
_WITH_UNIT = re.compile(r"([-$\d.,/ ]*\d%?) \([^\d()]+\)")
# Spreadsheets may show -8 as (8) or as 8-. With a comma before other than 3 digits it is a pair.
_AS_IN_ACCOUNTS = re.compile(rf"\(\$?{POINT_NUMBER}\)|[\d.,]+-")
_FAILED_FORMULA = re.compile(r"#[A-Z/0]+[!?]|#N/A")
_MAX_ANSWER_CHARS = 300


def read_question(record: Record, names: Names) -> Row:
    field = record.first_present(names["question"])
    if field is None or record.get(field) is None:
        raise _missing(record, field or "question")
    if numbers := _four_numbers(record, field) or _four_numbers(record, "question"):
        return _game_of_24(record, names, field, numbers)
    chat = read_chat(record, field)
    question = _asked(record, field, chat)
    # verl keeps the messages beside the bare question.
    messages = chat or read_chat(record, "prompt")

    body = record.first(names["body"])
    if body and is_one_text(record.get(body)):
        question = f"{record.text(body).strip()}\n{question}"
    else:
        body = None
    context, facts = record.first(names["passages"]), record.first(names["evidence"])
    passages, evidence = read_paragraphs(record, context, facts)
    info = {"messages": messages.messages} if messages else {}
    row = Row(Task(question, passages=passages, info=info, evidence=evidence))
    used = {"question": (body, field), "passages": (context,), "evidence": (facts,)}
    row.used = {role: tuple(filter(None, fields)) for role, fields in used.items()}
    if messages and not chat:
        row.used["messages"] = ("prompt",)

    answer = record.first_present(names["answers"])
    if names["answers"] and chat and chat.reply is not None and not answer:
        record, answer = Record(record.where, {**record.values, field: chat.reply}), field
    if not _add_options(row, record, names, answer) and names["answers"]:
        _add_answers(row, record, answer)
    return row


def _missing(record: Record, field: str) -> UserError:
    if field == "question":
        return record.missing(field, record.mappings_to_try("question"))
    return record.missing(field, f"{record.mappings_to_try('answers')}, or answers= for none")


def _asked(record: Record, field: str, chat: Chat | None) -> str:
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
    value = record.get(field)
    if isinstance(value, str) and re.fullmatch(r"\s*\[[\d\s,]{7,30}\]\s*", value):
        value = re.findall(r"\d+", value)
    if not isinstance(value, list) or len(value) != 4:
        return ()
    texts = [str(number).strip().removesuffix(".0") for number in value]
    return tuple(map(int, texts)) if all(re.fullmatch(r"\d{1,9}", t) for t in texts) else ()


def _game_of_24(record: Record, names: Names, field: str, numbers: tuple[int, ...]) -> Row:
    question = f"Use each of {numbers} once, with + - * / and brackets, to make 24."
    if worded := record.first(n for n in names["question"] if not _four_numbers(record, n)):
        question, field = _asked(record, worded, read_chat(record, worded)), worded
    answer = record.first(names["answers"])
    answers = read_answers(record, answer) if answer else ()
    task = Task(question, answers, info={"numbers": numbers}, gold={"scorer": "game24"})
    return Row(task, {"question": (field,), "answers": (answer,) if answer else ()})


def _add_options(row: Row, record: Record, names: Names, answer: str | None) -> bool:
    """Whether it is a multiple-choice question."""
    if not names["choices"]:
        return False
    wanted = names["answers"]
    # A mapping names one field, and no other may stand in for it.
    usual = (*LABEL_FIELDS, *wanted, *INDEX_FIELDS) if len(wanted) > 1 else wanted
    filled = [name for name in record.present(usual) if record.get(name) is not None]
    filled = filled or ([answer] if answer and record.get(answer) is not None else [])

    options = _given_options(record, names)
    if options is None and (wrong := found.wrong_columns(record)) and answer in filled:
        right = record.text(answer).strip()
        seed = record.text(record.first(names["id"])).strip() or row.task.question
        options = found.shuffled(record, right, wrong, seed)
        row.pick = Pick(record.where, answer, right, options, {TEXT: options.texts.index(right)})
        # A record may list them in its question as well, and that order stands.
        listed = found.options_in(row.task.question)
        if listed and (pick := read_pick(record, filled, listed)).meanings:
            options, row.pick = listed, pick
    elif options is None:
        # Letters may also mark a problem's parts, so they are options only if the gold is one.
        options = found.options_in(row.task.question) if filled else None
        if not options or record.text("scorer").strip() not in ("", "choice"):
            return False
        pick = read_pick(record, filled, options)
        # Gold that is a formula has other spellings, which only the scorer of maths knows.
        if not pick.meanings or (
            LABEL not in pick.meanings and look_of([pick.value]) is Look.MATHS
        ):
            return False
        row.pick = pick
    elif wanted:
        if not filled:
            raise _missing(record, answer or "answer")
        row.pick = read_pick(record, filled, options)

    question = found.listed_under(row.task.question, options)
    row.task = replace(
        row.task, question=question, info={**row.task.info, "choices": options.texts}
    )
    row.used |= {"choices": options.fields, "answers": (row.pick.field,) if row.pick else ()}
    return True


def _given_options(record: Record, names: Names) -> found.Options | None:
    if "columns" in names:
        return found.read_columns(record, names["columns"])
    field = record.first(names["choices"])
    if field and record.structure(field) not in ([], {}):
        return found.read_options(record, field)
    return found.read_columns(record, found.option_columns(record))


def _add_answers(row: Row, record: Record, field: str | None) -> None:
    if field is None:
        raise _missing(record, "answer")
    row.used["answers"] = (field,)
    if is_structured(value := record.structure(field)):
        row.task = replace(row.task, gold={field.rpartition(".")[2]: value, STRUCTURED: field})
        return
    answers = read_answers(record, field)
    if not answers:
        # SQuAD 2 marks a question that has no answer, which the empty reply matches.
        if record.get("is_impossible") is True or record.get(f"{field}.text") == []:
            row.task = replace(row.task, answers=("",))
            return
        # MATH's copies may leave the answer blank, and box it in the solution.
        if not last_boxes(solution := str(record.get("solution")))[0]:
            raise record.error(field, "is empty")
        answers = (solution,)

    row.has_latex = is_latex(answers)
    if final := _final_answer(answers):
        row.quantity = final
        if _WORKED_ANSWER.search(answers[0][-200:]) and re.fullmatch(f"-?{POINT_NUMBER}", final):
            final = final.replace(",", "")
        answers, row.as_written, row.look = (final,), (final,), Look.MATHS
    else:
        aliases = read_answers(record, "answer_aliases")
        answers = tuple(dict.fromkeys(answers + aliases))
        row.as_written = _as_written(record, field, answers)
        # A number that JSON or Parquet stores as one has no convention.
        is_text = isinstance(value[0] if isinstance(value, list) else value, str | dict)
        row.quantity = answers[0] if len(answers) == 1 and is_text else ""
        if record.delimiter and _FAILED_FORMULA.fullmatch(row.quantity):
            raise record.error(field, f"is {row.quantity}, the error of a spreadsheet's formula")
        if record.delimiter and _AS_IN_ACCOUNTS.fullmatch(row.quantity):
            raise record.error(
                field, f"is {row.quantity!r}. If that is negative, write - before it"
            )
        # Whether [1990, 1991] is two years or an interval is for the other rows to tell.
        row.look = (
            Look.TEXT
            if isinstance(value, list) and len(answers) > len(row.as_written)
            else look_of(answers)
        )
    row.task = replace(row.task, answers=answers)


def _final_answer(answers: tuple[str, ...]) -> str:
    """What a worked solution comes to."""
    if len(answers) != 1:
        return ""
    if worked := _WORKED_ANSWER.search(answers[0][-200:]):
        return worked[1]
    return "".join(last_boxes(answers[0])[0][-1:])


def _as_written(record: Record, field: str, answers: tuple[str, ...]) -> tuple[str, ...]:
    written, parsed = record.get(field), record.structure(field)
    is_texts = isinstance(parsed, list) and all(isinstance(item, str) for item in parsed)
    if isinstance(written, str) and isinstance(parsed, list) and not is_texts:
        return (written.strip(),)
    if field == "solution" and len(answers[0]) > _MAX_ANSWER_CHARS:
        return ()
    return tuple(unit[1] if (unit := _WITH_UNIT.fullmatch(text)) else text for text in answers)
