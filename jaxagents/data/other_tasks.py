"""Reads the records of coding and writing tasks."""

from jaxagents.data.record import Record
from jaxagents.data.row import Names, Row
from jaxagents.types.tree import Passage, Task


def read_humaneval(record: Record, names: Names) -> Row:
    field, name = _prompt_field(record, names, "prompt"), record.text("entry_point").strip()
    if record.get("test") is None or not name:
        raise record.missing("test" if name else "entry_point")
    # As published, `test` defines `check` and never calls it, so any code would pass.
    test = f"{record.text('test')}\n\ncheck({name})\n"
    gold = {"tests": (test,), "solution": record.text(field) + record.text("canonical_solution")}
    read = record.present(("test", "entry_point", "canonical_solution"))
    task = Task(record.text(field), info={"entry_point": name, "tests": (), "setup": ""}, gold=gold)
    return Row(task, {"question": (field,), "tests": read})


def read_mbpp(record: Record, names: Names) -> Row:
    field = _prompt_field(record, names, "text")
    if not (tests := _lines_of_code(record, "test_list")):
        raise record.missing("test_list")
    setup = [*_lines_of_code(record, "test_imports"), record.text("test_setup_code")]
    # The text does not name the function, so one test has to be shown.
    info = {"tests": tests[:1], "setup": "\n".join(setup).strip()}
    gold = {"tests": tests[1:], "solution": record.text("code")}
    read = record.present(("test_list", "test_imports", "test_setup_code", "code"))
    task = Task(record.text(field).strip(), info=info, gold=gold)
    return Row(task, {"question": (field,), "tests": read})


def read_abstract(record: Record, names: Names) -> Row:
    title, text = (" ".join(record.text(name).split()) for name in ("title", "abstract"))
    if not (title and text):
        raise record.missing("abstract" if title else "title")
    task = Task(title, passages=(Passage(title, text),), info={"source": text})
    return Row(task, {"question": ("title",), "passages": ("abstract",)})


def _prompt_field(record: Record, names: Names, usual: str) -> str:
    field = record.first_present(names["question"]) or usual
    if record.get(field) is None:
        raise record.missing(field)
    return field


def _lines_of_code(record: Record, field: str) -> tuple[str, ...]:
    lines = record.structure(field) or []
    lines = lines if isinstance(lines, list) else [lines]
    return tuple(record.as_text(field, line) for line in lines)
