"""The layouts of task files, as a table, and how a record is matched to one."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from jaxagents.data.answers import ANSWERS
from jaxagents.data.chats import CHATS
from jaxagents.data.looks import Look, look_of
from jaxagents.data.options import CHOICES
from jaxagents.data.other_tasks import read_abstract, read_humaneval, read_mbpp
from jaxagents.data.paragraphs import EVIDENCE, PASSAGES
from jaxagents.data.questions import read_question
from jaxagents.data.record import Record, fold
from jaxagents.data.row import Names, Row

QUESTION = (
    "question",
    "query",
    "question_text",
    "problem",
    "extra_info.question",
    "prompt",
    "input",
)
ID = ("id", "_id", "question_id", "task_id", "pid", "qid", "uid", "unique_id", "record_id")
USUAL_NAMES: Names = {
    "question": (*QUESTION, *CHATS),
    "body": ("body",),
    "answers": ANSWERS,
    "id": ID,
    "passages": PASSAGES,
    "evidence": EVIDENCE,
    "choices": (*CHOICES, "question.choices"),
    "kind": ("ability", "data_source"),
}
# What marks a task that has no question field.
OTHER_MARKS = ("instruction", "test_list", "abstract", "paragraphs", "qas")
_ALSO_GOLD = ("tests", "messages", "kind")
_READ_ANYWHERE = {"scorer", "answeraliases"}


@dataclass(frozen=True)
class Layout:
    marks: tuple[str, ...]
    """A record has all of these fields,"""
    lacks: tuple[str, ...] = ()
    """and none of these."""
    names: Names = field(default_factory=dict)
    """Where it departs from the usual names."""
    read: Callable[[Record, Names], Row] = read_question
    maths: bool = False
    """Whether an answer that is a number or a formula is maths, whatever the other rows hold."""


_READING: Names = {"body": ("body", "passage", "article", "story", "context")}
# The first that fits is used.
LAYOUTS = {
    "HumanEval": Layout(("entry_point", "test"), read=read_humaneval),
    "MBPP": Layout(("test_list",), read=read_mbpp),
    "abstracts": Layout(("abstract",), lacks=USUAL_NAMES["question"], read=read_abstract),
    # `query` is what the model is asked, and `question` is raw material.
    "AgentFlow": Layout(("pid", "query"), names={"question": ("query",)}),
    "OlympiadBench": Layout(
        ("final_answer", "answer_type"), names={"body": ("context",), "passages": ()}, maths=True
    ),
    "TabMWP": Layout(("table", "ans_type"), names={"body": ("table",)}, maths=True),
    "RACE, AGIEval, LogiQA": Layout(("options",), names=_READING),
    "reading with choices": Layout(("choices",), names=_READING),
    "SVAMP, ASDiv": Layout(("body",), maths=True),
    "MATH": Layout(("problem",), maths=True),
    "Alpaca": Layout(
        ("instruction",),
        lacks=tuple(name for name in USUAL_NAMES["question"] if name != "input"),
        names={"question": ("instruction",), "body": ("input",), "answers": (*ANSWERS, "output")},
    ),
    "TRL": Layout(("prompt", "completion"), names={"answers": (*ANSWERS, "completion")}),
    "question and answer": Layout(()),
}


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


def read_row(record: Record, fields: Mapping[str, str]) -> Row:
    """`fields` overrides the usual names. The task's id is empty if the record has none."""
    mapped = _mapped_names(record, fields)
    layout = next(
        layout
        for layout in LAYOUTS.values()
        if record.present(layout.marks) == layout.marks
        and not (layout.lacks and record.present((*layout.lacks, *mapped.get("question", ()))))
    )
    names = {**USUAL_NAMES, **layout.names, **mapped}
    # A field that a mapping gives another role is not also a part of the question.
    taken = {fold(name) for role in mapped.keys() - {"body"} for name in mapped[role]}
    names["body"] = tuple(name for name in names["body"] if fold(name) not in taken)
    row = layout.read(record, names)
    if layout.maths and row.look is Look.TEXT and look_of(row.as_written) is Look.PLAIN:
        row.look = Look.PLAIN
    if layout.maths and row.look is Look.PLAIN:
        row.look = Look.MATHS
    scorer, kinds = record.text("scorer").strip(), record.present(names["kind"])
    row.kind = tuple(str(record.get(name)).strip().lower() for name in kinds)
    row.delimiter = record.delimiter
    if row.look in (Look.TEXT, Look.PLAIN) and "math" in (scorer, *row.kind):
        row.look = Look.MATHS

    name, shown = record.first(names["id"]), names.get("info", ())
    row.used |= {"id": (name,) if name else (), "info": shown, "kind": kinds}
    row.used = {role: tuple(map(record.spelling, some)) for role, some in row.used.items()}
    read = {name for role, some in row.used.items() if role not in _ALSO_GOLD for name in some}
    # Any field that is not understood may give the answer away, so only the reward sees it.
    rest = {k: value for k, value in record.values.items() if k not in read or k == "solution"}
    known = {fold(name.partition(".")[0]) for some in row.used.values() for name in some}
    row.unused = tuple(
        key for key in rest if key not in read and fold(key) not in known | _READ_ANYWHERE
    )
    row.where, row.task = (
        record.where,
        replace(
            row.task,
            id=record.text(name).strip(),
            info={**row.task.info, **{name: record.get(name) for name in shown}},
            gold={**rest, **row.task.gold, **({"scorer": scorer} if scorer else {})},
        ),
    )
    return row


def _mapped_names(record: Record, fields: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    names = {}
    for role, given in fields.items():
        several = role in ("info", "choices") and not record.has(given)
        names[role] = tuple(filter(None, map(str.strip, given.split(",") if several else [given])))
        for name in names[role]:
            if not record.has(name):
                raise record.missing(name, record.mappings_to_try(role))
    if len(names.get("choices", ())) > 1:
        names["columns"] = names["choices"]
    return names
