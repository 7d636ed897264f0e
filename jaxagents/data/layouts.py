"""Makes a task of a record, by recognising its layout."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxagents.data.answers import ANSWERS, read_answers
from jaxagents.data.choices import ANSWER_INDEX, CHOICES, with_choices
from jaxagents.data.paragraphs import EVIDENCE, PASSAGES, read_paragraphs
from jaxagents.data.record import Record, fold
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage, Task

QUESTION = (
    "question",
    "query",
    "question_text",
    "problem",
    "extra_info.question",
    "prompt",
    "input",
)
ID = ("id", "_id", "question_id", "task_id", "pid", "qid", "uid", "unique_id")
USUAL_NAMES = {
    "question": QUESTION,
    "answers": ANSWERS,
    "id": ID,
    "passages": PASSAGES,
    "evidence": EVIDENCE,
    "choices": CHOICES,
}
# What marks a task that has no question field: MBPP, an abstract, and SQuAD's nesting.
OTHER_MARKS = ("test_list", "abstract", "paragraphs", "qas")

_FORMAT_INSTRUCTION = "When ready, output the final answer enclosed in <answer>"
_WORKED_ANSWER = re.compile(r"(?:^|\s)####\s*(-?[\d.,/]+)\s*$")


def questions_in(record: Record) -> Iterator[Record]:
    """The record itself, or each question of an article or paragraph in SQuAD's layout."""
    paragraphs = [record.values] if record.has("qas") else record.get("paragraphs")
    if record.first_present(QUESTION) or not isinstance(paragraphs, list):
        yield record
        return
    for index, paragraph in enumerate(paragraphs, 1):
        where = f"{record.where}, paragraph {index}"
        inner = Record(where, paragraph if isinstance(paragraph, dict) else {})
        questions = inner.get("qas")
        if not isinstance(questions, list) or not all(isinstance(q, dict) for q in questions):
            raise record.missing("question") if questions is None else inner.missing("qas")
        shared = {"title": record.get("title"), "context": inner.get("context")}
        for number, question in enumerate(questions, 1):
            yield Record(f"{where}, question {number}", {**shared, **question})


def to_task(record: Record, fields: Mapping[str, str]) -> Task:
    """The task, whose id is empty if the record has none. `fields` overrides the usual names."""
    names = {role: _field(record, role, fields.get(role)) for role in USUAL_NAMES}

    if record.get("entry_point") and record.get("test"):
        task = _humaneval(record, names["question"])
    elif record.get("test_list"):
        task = _mbpp(record, names["question"] or "text")
    elif record.get("abstract") and not names["question"]:
        task = _abstract(record)
    else:
        task = _question(record, names, fields)

    shown = [name.strip() for name in fields.get("info", "").split(",") if name.strip()]
    for name in shown:
        if not record.has(name):
            raise record.missing(name)
    # Any field that is not understood may give the answer away, so only the reward sees it.
    used = {fold(name) for name in [*names.values(), *shown] if name}
    rest = {key: value for key, value in record.values.items() if fold(key) not in used}
    return dataclasses.replace(
        task,
        id=record.text(names["id"]).strip(),
        info={**task.info, **{name: record.get(name) for name in shown}},
        gold={**rest, **task.gold},
    )


def _field(record: Record, role: str, mapped: str | None) -> str | None:
    if mapped and not record.has(mapped):
        raise record.missing(mapped)
    names = USUAL_NAMES[role] if mapped is None else [mapped] if mapped else []
    return record.first_present(names) if role in ("question", "answers") else record.first(names)


def _question(record: Record, names: Mapping[str, str | None], fields: Mapping[str, str]) -> Task:
    field = names["question"]
    numbers = _four_numbers(record, field)
    # In AgentFlow's files `query` is what the model is asked; `question` is raw material.
    if "question" not in fields and record.get("query") and (numbers or record.has("pid")):
        field = "query"
    if numbers and field != "query":
        question = f"Use each of {numbers} once, with + - * / and brackets, to make 24."
    else:
        question = _question_text(record, field)
    # The team's own prompt sets the format, and these words would end up in search queries.
    question = question.partition(_FORMAT_INSTRUCTION)[0].strip() or question
    passages, evidence = read_paragraphs(record, names["passages"], names["evidence"])
    task = Task(question, passages=passages, evidence=evidence)

    answer = names["answers"]
    if numbers:
        answers = read_answers(record, answer) if answer else ()
        return Task(question, answers, info={"numbers": numbers}, gold={"scorer": "game24"})
    if fields.get("answers") == "":
        return with_choices(task, record, names["choices"], None) if names["choices"] else task
    if names["choices"]:
        given = record.first([answer or "answer", *ANSWER_INDEX])
        if given is None:
            raise _missing(record, answer or "answer")
        return with_choices(task, record, names["choices"], given)
    answers, is_maths = _answers(record, answer)
    return dataclasses.replace(task, answers=answers, gold={"scorer": "math"} if is_maths else {})


def _missing(record: Record, field: str) -> UserError:
    example = "question=NAME" if field == "question" else "answers=NAME, or answers= for none"
    return record.missing(field, f". A field mapping names another: {example}")


def _question_text(record: Record, field: str | None) -> str:
    if field is None or record.get(field) is None:
        raise _missing(record, field or "question")
    value = record.get(field)
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        asked = [message.get("content") for message in value if message.get("role") == "user"]
        if len(asked) != 1:
            raise record.error(field, f"must hold one user message, not {len(asked)}")
        value = asked[0]
    elif isinstance(value, dict) and "text" in value:
        value = value["text"]
    if not (text := record.as_text(field, value).strip()):
        raise record.error(field, "is empty")
    return text


def _four_numbers(record: Record, field: str | None) -> tuple[int, ...]:
    value = record.get(field) if field else None
    if isinstance(value, str) and re.fullmatch(r"\s*\[[\d\s,]{7,30}\]\s*", value):
        value = re.findall(r"\d+", value)
    if not isinstance(value, list) or len(value) != 4:
        return ()
    texts = [str(number).strip().removesuffix(".0") for number in value]
    return tuple(map(int, texts)) if all(re.fullmatch(r"\d{1,9}", t) for t in texts) else ()


def _answers(record: Record, field: str | None) -> tuple[tuple[str, ...], bool]:
    """The answers, and whether they are to be compared as maths."""
    is_maths = (
        record.has("problem")
        or (field == "final_answer" and record.has("difficulty"))  # DeepMath
        or str(record.get("ability")).lower() == "math"  # verl
        or (record.has("pid") and type(record.get("answer")) in (int, float))  # AIME, AMC
        or record.get("scorer") == "math"
    )
    if field is None:
        if is_maths and (boxed := _last_boxed(record.text("solution"))):
            return (boxed,), True
        raise _missing(record, "answer")
    answers = read_answers(record, field, verbatim=is_maths)
    if len(answers) == 1 and (worked := _WORKED_ANSWER.search(answers[0][-200:])):
        return (re.sub(r"(?<=\d),(?=\d{3}\b)", "", worked[1]),), True
    if not answers:
        # SQuAD 2 marks a question that has no answer, which the empty reply matches.
        if record.get("is_impossible") is True or record.get(f"{field}.text") == []:
            return ("",), False
        raise record.error(field, "is empty")
    aliases = read_answers(record, "answer_aliases")
    return tuple(dict.fromkeys(answers + aliases)), is_maths


def _last_boxed(solution: str) -> str:
    _, found, rest = solution.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if found else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[: brace.start()].strip()
    return ""


def _humaneval(record: Record, field: str | None) -> Task:
    if field is None or record.get(field) is None:
        raise record.missing(field or "prompt")
    name = record.text("entry_point").strip()
    # As published, `test` defines `check` and never calls it, so any code would pass.
    test = f"{record.text('test')}\n\ncheck({name})\n"
    gold = {"tests": (test,), "solution": record.text(field) + record.text("canonical_solution")}
    return Task(record.text(field), info={"entry_point": name, "tests": (), "setup": ""}, gold=gold)


def _mbpp(record: Record, field: str) -> Task:
    if record.get(field) is None:
        raise record.missing(field)
    tests = _lines_of_code(record, "test_list")
    setup = [*_lines_of_code(record, "test_imports"), record.text("test_setup_code")]
    # The text does not name the function, so one test has to be shown.
    info: dict[str, Any] = {"tests": tests[:1], "setup": "\n".join(setup).strip()}
    gold = {"tests": tests[1:], "solution": record.text("code")}
    return Task(record.text(field).strip(), info=info, gold=gold)


def _lines_of_code(record: Record, field: str) -> tuple[str, ...]:
    lines = record.structure(field) or []
    lines = lines if isinstance(lines, list) else [lines]
    return tuple(record.as_text(field, line) for line in lines)


def _abstract(record: Record) -> Task:
    title, text = (" ".join(record.text(name).split()) for name in ("title", "abstract"))
    if not title:
        raise record.missing("title")
    return Task(title, passages=(Passage(title, text),), info={"source": text})
