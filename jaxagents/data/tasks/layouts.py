"""Lists the layouts of task files, matches a record to one, and reads it by that layout."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from jaxagents.data.formats.record import Record, fold
from jaxagents.data.tasks.answers import ANSWERS
from jaxagents.data.tasks.chats import CHATS
from jaxagents.data.tasks.looks import Look, look_of
from jaxagents.data.tasks.paragraphs import EVIDENCE, PASSAGES
from jaxagents.data.tasks.questions import read_question
from jaxagents.data.tasks.row import Names, Row
from jaxagents.types.tree import Passage

QUESTION = (
    "question",
    "query",
    "question_text",
    "problem",
    "extra_info.question",
    "prompt",
    "input",
)
USUAL_NAMES: Names = {
    "question": (*QUESTION, *CHATS),
    "body": ("body",),
    "answers": ANSWERS,
    "id": ("id", "_id", "question_id", "task_id", "pid", "qid", "uid", "unique_id", "record_id"),
    "passages": PASSAGES,
    "evidence": EVIDENCE,
    "choices": ("choices", "options", "answer_choices", "endings", "question.choices"),
    "kind": ("ability", "data_source"),
}
OTHER_MARKS = ("instruction", "test_list", "abstract", "paragraphs", "qas")
"""These fields mark a task that has no question field."""
# The fields that are read for these keys also stay in the task's `gold`.
_ALSO_GOLD = ("tests", "messages", "kind")


def _read_humaneval(row: Row, record: Record, names: Names) -> None:
    row.question = _read_prompt(row, record, names, "prompt")
    function = record.text("entry_point").strip()
    if record.get("test") is None or not function:
        raise record.missing("test" if function else "entry_point")
    # As published, `test` defines `check` and never calls it, so any code would pass.
    test = f"{record.text('test')}\n\ncheck({function})\n"
    row.info = {"entry_point": function, "tests": (), "setup": ""}
    row.gold = {"tests": (test,), "solution": row.question + record.text("canonical_solution")}
    row.used["tests"] = record.present(("test", "entry_point", "canonical_solution"))


def _read_mbpp(row: Row, record: Record, names: Names) -> None:
    row.question = _read_prompt(row, record, names, "text").strip()
    if not (tests := _lines_of_code(record, "test_list")):
        raise record.missing("test_list")
    setup = [*_lines_of_code(record, "test_imports"), record.text("test_setup_code")]
    # The text does not name the function, so one test has to be shown.
    row.info = {"tests": tests[:1], "setup": "\n".join(setup).strip()}
    row.gold = {"tests": tests[1:], "solution": record.text("code")}
    row.used["tests"] = record.present(("test_list", "test_imports", "test_setup_code", "code"))


def _read_abstract(row: Row, record: Record, names: Names) -> None:
    title, text = (" ".join(record.text(name).split()) for name in ("title", "abstract"))
    if not (title and text):
        raise record.missing("abstract" if title else "title")
    row.question = title
    row.passages = (Passage(title, text),)
    row.info = {"source": text}
    row.used = {"question": ("title",), "passages": ("abstract",)}


def _read_prompt(row: Row, record: Record, names: Names, usual: str) -> str:
    name = record.first_present(names["question"]) or usual
    if record.get(name) is None:
        raise record.missing(name)
    row.used["question"] = (name,)
    return record.text(name)


def _lines_of_code(record: Record, name: str) -> tuple[str, ...]:
    lines = record.structure(name) or []
    lines = lines if isinstance(lines, list) else [lines]
    return tuple(record.as_text(name, line) for line in lines)


@dataclass(frozen=True)
class Layout:
    """A Layout is a family of task files, known by its fields, and the way to read its records."""

    marks: tuple[str, ...]
    """A record has all of these fields."""
    lacks: tuple[str, ...] = ()
    """A record has none of these fields."""
    names: Names = field(default_factory=dict)
    """These replace the usual names."""
    read: Callable[[Row, Record, Names], None] = read_question
    """This fills in a row from a record."""
    maths: bool = False
    """If set, an answer that is a number or a formula is maths, whatever the other rows hold."""


_READING: Names = {"body": ("body", "passage", "article", "story", "context")}
# The first that fits a record is used.
LAYOUTS = {
    "HumanEval": Layout(("entry_point", "test"), read=_read_humaneval),
    "MBPP": Layout(("test_list",), read=_read_mbpp),
    "abstracts": Layout(("abstract",), lacks=USUAL_NAMES["question"], read=_read_abstract),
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
    """Yields the record itself, or each question of an article or a paragraph in SQuAD's layout."""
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
    """Reads one record by its layout. `fields` is the user's mapping, which overrides any name."""
    mapped = _mapped_names(record, fields)
    layout = next(
        layout
        for layout in LAYOUTS.values()
        if record.present(layout.marks) == layout.marks
        and not (layout.lacks and record.present((*layout.lacks, *mapped.get("question", ()))))
    )
    names = {**USUAL_NAMES, **layout.names, **mapped}
    # A field that a mapping gives to another key is not also a part of the question.
    taken = {fold(name) for key in mapped.keys() - {"body"} for name in mapped[key]}
    names["body"] = tuple(name for name in names["body"] if fold(name) not in taken)
    row = Row(record.where, delimiter=record.delimiter)
    layout.read(row, record, names)

    id_field = record.first(names["id"])
    kind_fields = record.present(names["kind"])
    info_fields = names.get("info", ())
    row.id = record.text(id_field).strip()
    row.kind = tuple(str(record.get(name)).strip().lower() for name in kind_fields)
    row.info |= {name: record.get(name) for name in info_fields}
    row.used |= {"id": (id_field,), "info": info_fields, "kind": kind_fields}
    _keep_other_fields(row, record)
    if scorer := record.text("scorer").strip():
        row.gold["scorer"] = scorer
    if row.look in (Look.TEXT, Look.PLAIN):
        is_formula = layout.maths and Look.PLAIN in (row.look, look_of(row.as_written))
        if is_formula or "math" in (scorer, *row.kind):
            row.look = Look.MATHS
    return row


def _keep_other_fields(row: Row, record: Record) -> None:
    """Puts the fields that were not read in the row's gold, since they may give the answer away."""
    used = {key: tuple(map(record.spelling, filter(None, row.used[key]))) for key in row.used}
    read = {name for key in used.keys() - _ALSO_GOLD for name in used[key]}
    others = {key: record.values[key] for key in record.values if key not in read - {"solution"}}
    known = {fold(name.partition(".")[0]) for names in used.values() for name in names}
    known |= {"scorer", "answeraliases"}  # These are read in any layout.
    row.used |= used
    row.unused = tuple(key for key in others if key not in read and fold(key) not in known)
    row.gold = others | row.gold


def _mapped_names(record: Record, fields: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """Returns the user's mapping as names, and refuses one that the record lacks."""
    names = {}
    for key, text in fields.items():
        is_list = key in ("info", "choices") and not record.has(text)
        names[key] = tuple(filter(None, map(str.strip, text.split(",") if is_list else [text])))
        for name in names[key]:
            if not record.has(name):
                raise record.missing(name, record.mappings_to_try(key))
    if len(names.get("choices", ())) > 1:
        names["columns"] = names["choices"]
    return names
