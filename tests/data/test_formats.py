"""However a file was saved, it gives the same tasks or an error that says where and why."""

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import random
import tarfile
import time
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from jaxagents.data.formats import files
from jaxagents.data.formats.record import MAX_DEPTH, MAX_RECORD_CHARS
from jaxagents.data.reading import read_tasks
from jaxagents.types.errors import UserError

ROWS = [
    ("q1", 'Who wrote "Faust", the play?', "Goethe"),
    ("007", "Où est le café;\nvite?", "Zürich"),
    ("q3", "Which word means nothing?", "None"),
]
OBJECTS = [{"id": i, "question": q, "answer": a} for i, q, a in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


def table(header=("id", "question", "answer"), rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def parquet(rows=OBJECTS):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


def zipped(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, LINES)
    return buffer.getvalue()


def tarred(*names):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = len(LINES.encode())
            archive.addfile(member, io.BytesIO(LINES.encode()))
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "tasks.dat"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(task.id, task.question, *task.answers) for task in read_tasks(str(path))]

    return read


SAME = {
    "json lines": LINES,
    "json lines with blank lines and CRLF": "\r\n" + LINES.replace("\n", "\r\n\r\n"),
    "json lines with a mark": LINES.encode("utf-8-sig"),
    "array": json.dumps(OBJECTS),
    "indented objects": "".join(json.dumps(row, indent=2) for row in OBJECTS),
    "wrapped": json.dumps({"tags": ["a"], "meta": {"n": 3}, "items": OBJECTS, "version": 1.5}),
    "keyed by id": json.dumps({i: {"question": q, "answer": a} for i, q, a in ROWS}),
    "csv": table(),
    "tsv": table(delimiter="\t"),
    "semicolons": table(delimiter=";"),
    "excel": ("sep=;\r\n" + table(delimiter=";").replace("\n", "\r\n")).encode("utf-8-sig"),
    "old mac line ends": table().replace("\n", "\r"),
    "utf-16": table(delimiter="\t").encode("utf-16"),
    "utf-16 with no mark": LINES.encode("utf-16-le"),
    "big-endian utf-16": ("\ufeff" + table()).encode("utf-16-be"),
    "big-endian utf-16 with no mark": table().encode("utf-16-be"),
    "utf-32": LINES.encode("utf-32"),
    "capitalised header": table((" ID", "Question ", "GOLDEN ANSWERS")),
    "blank rows": table(rows=[(), ROWS[0], ("", "", ""), *ROWS[1:], ()]),
    "title": "Quiz, autumn\n\n" + table(),
    "title that is a field name": "Question,,\n" + table(),
    "title in brackets": "[Draft] quiz\n" + table(),
    "repeated header": table(rows=ROWS[:1]) + table(rows=ROWS[1:]),
    "row numbers": table(("", "id", "question", "answer"), [(n, *r) for n, r in enumerate(ROWS)]),
    "trailing delimiters": table(rows=[(*row, "") for row in ROWS]),
    "fenced table": f"```csv\n{table()}```\n",
    "parquet": parquet(),
    "gzip": gzip.compress(LINES.encode()),
    "gzipped parquet": gzip.compress(parquet()),
    "bzip2": bz2.compress(table().encode()),
    "xz": lzma.compress(LINES.encode()),
    "zstd": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "zip": zipped("README.md", "__MACOSX/._a.jsonl", "a.jsonl"),
    "tar": tarred("deep/a.jsonl"),
}


@pytest.mark.parametrize("form", SAME)
def test_every_form_reads_like_the_clean_one(read, form):
    assert read(SAME[form]) == ROWS


GOOD = '{"question": "a", "answer": "b"}\n'
REFUSED = {
    GOOD + '\n{"question": "c"}': "line 3: field 'answer' is missing",
    GOOD + '{"answer": "c"}': "line 2: field 'question' is missing",
    GOOD + '{"question": "c", "answer": null}': "line 2: field 'answer' is empty",
    GOOD + '{"question": "c", "answer": []}': "line 2: field 'answer' is empty",
    GOOD + '{"question": {"a": 1}, "answer": "b"}': "line 2: field 'question' must be text",
    GOOD + '{"question": "c", "answer": "d"\n' + GOOD: "line 2: not valid JSON",
    GOOD + '{"question": "c", "ans': "line 2: not valid JSON: unterminated string",
    GOOD + '"text"': "line 2: a record must be an object",
    '{"question": "a", "answer": "b", "answer": "c"}': "line 1: field 'answer' occurs twice",
    '{"Question": "a", "QUESTION": "b", "answer": "c"}': "field 'question' is ambiguous",
    f"[\n{GOOD},\n{GOOD}": "line 5: .* may be cut short",
    f'{{"data": [\n{GOOD},\n{{"question": "c"}}]}}': "line 4: field 'answer' is missing",
    f'{{"data": [\n{{"q": "c"}},\n{GOOD}]}}': "item 1 of 'data' has no field 'question'",
    f'{{"train": [{GOOD}], "test": [{GOOD}]}}': "both 'train' and 'test' hold records",
    f'{{"steps": [{GOOD}]}}\n{GOOD}': "line 1: field 'question' is missing",
    "// exported today\n" + json.dumps(OBJECTS, indent=1): "line 2: JSON starts here",
    'question,answer\n"a\nb",c\nd,\n': "line 4: field 'answer' is empty",
    "question,answer\na,(12.5)\n": "line 2: field 'answer' is .* If that is negative",
    "question,answer\na,12-\n": "line 2: field 'answer' is .* If that is negative",
    "question,answer\na,#REF!\n": "line 2: field 'answer' is #REF!, the error of a",
    "question,answer,label\na,,easy\n": "line 2: field 'answer' is empty",
    "question,answer\nParis, or Rome?,Paris\n": "line 2: cell 3, 'Paris', is under no field",
    "question,answer,note\na,b,\nParis, or Rome?,Paris,\n": "line 3: .* both 3 and 4 cells",
    'question,answer\n"a,b\nc,d\n': "line 2: a cell opens a double quote",
    'question\tanswer\n"a\tb\nc 12"\td\n': "line 2: a cell opens a double quote",
    "question,answer,answer\na,b,c\n": "line 1: field 'answer' heads several columns",
    "Who?,Me\nWhere?,Here\n": "line 1: .* nor the header of a table",
    "question,answer\n": "holds no tasks",
    " \n": "holds no tasks",
    "question,answer\na,b\nOù?,c\n".encode("cp1252"): "line 3: .* Save the file as UTF-8",
    (GOOD * 20_000 + "Où?").encode("cp1252"): "line 20001: .* Save the file as UTF-8",
    (GOOD * 2 + "\ud800a").encode("utf-16", "surrogatepass"): "line 3: .* Save the file as UTF-8",
    (GOOD + "é").encode()[:-1]: "line 2: .* Save the file as UTF-8",
    "question,answer\na,b\nc\0,d\n": "line 3: has a zero byte",
    parquet([{"question": "Où?".encode("cp1252"), "answer": "a"}]): "row 1: .* must be text",
    gzip.compress(LINES.encode())[:-20]: "damaged or cut short",
    parquet()[:-20]: "damaged Parquet",
    parquet([*OBJECTS, {"question": "a"}]): "row 4: field 'answer' is empty",
    zipped("train.jsonl", "test.jsonl"): "several files",
    tarred("train.jsonl", "test.jsonl"): "several files",
    zipped("[Content_Types].xml", "xl/workbook.xml"): "Save it as CSV",
    pickle.dumps(OBJECTS): "a pickle, which is never loaded",
    "version https://git-lfs.github.com/spec/v1\n": "Git LFS pointer",
}


@pytest.mark.parametrize("content", REFUSED, ids=range(len(REFUSED)))
def test_an_error_names_the_file_the_line_and_the_cause(read, content):
    with pytest.raises(UserError, match=rf"tasks\.dat.*{REFUSED[content]}"):
        read(content)


def test_bytes_in_parquet_become_text_but_an_image_stays_bytes(tmp_path):
    row = {"question": "Où?".encode(), "answer": [b"a"], "level": b"easy", "image": b"\x89PNG"}
    (tmp_path / "tasks").write_bytes(parquet([row]))
    [task] = read_tasks(str(tmp_path / "tasks"))
    assert (task.question, task.answers) == ("Où?", ("a",))
    assert task.gold == {"level": "easy", "image": b"\x89PNG"}


def test_an_unquoted_tsv_keeps_its_quotation_marks(read):
    assert read('id\tquestion\tanswer\n1\t"Jaws" is by?\tHim\n') == [("1", '"Jaws" is by?', "Him")]


def test_rows_that_a_sort_put_above_the_header_are_not_lost(read):
    for sheet in ("q0,Stray?,Yes\n" + table(), "Age?,9,\nquestion,answer,note\nWho?,Me,\n"):
        with pytest.raises(UserError, match=r"line 1: .* looks like a row, but the header is on"):
            read(sheet)


def test_a_title_as_wide_as_the_table_needs_a_blank_line_under_it(read, caplog):
    assert read("Quiz,autumn,round 2\n\n" + table()) == ROWS
    assert "line 1: skipped 'Quiz,autumn,round 2'" in caplog.text


def test_half_a_surrogate_pair_becomes_a_replacement_character(read):
    assert read('{"id": 1, "question": "a\\ud800", "answer": "b"}') == [("1", "a\ufffd", "b")]


@pytest.mark.parametrize("seed", range(6))
def test_records_that_straddle_chunks_match_the_json_module(read, monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(files, "_CHUNK", chance.randrange(17, 60))

    def text():
        return "x" + "".join(chance.choices('é😀"\\\n{}[], a', k=chance.randrange(40))) + "x"

    rows = [
        {"id": str(n), "n": [-1.5e-7, True, None], "question": text(), "answer": text()}
        for n in range(40)
    ]
    whole = json.dumps(
        {"size": 12345.678, "data": rows}, ensure_ascii=seed % 2, indent=seed or None
    )
    assert read(whole) == [(row["id"], row["question"], row["answer"]) for row in rows]


def nested(levels):
    return GOOD + GOOD[:-2] + ', "x": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"


def test_nesting_is_read_up_to_the_limit(read):
    assert len(read(nested(MAX_DEPTH))) == 2
    for levels in (MAX_DEPTH + 1, 100_000):
        with pytest.raises(UserError, match=r"line 2: .* nested over the limit of 64"):
            read(nested(levels))
    with pytest.raises(UserError, match="field 'answer' is nested over"):
        read("question,answer\na," + "[" * 5000 + "]" * 5000)


@pytest.mark.parametrize(
    "start",
    ['{"question": "', '[{"question": "', '{"data": [{"question": "', "question,answer\na,"],
)
def test_an_endless_record_is_refused_without_being_unpacked(read, start):
    # Members of a gzip file join up, so this unpacks to 2 GB.
    content = gzip.compress(start.encode()) + gzip.compress(b"a" * 1_000_000) * 2000
    began = time.process_time()
    with pytest.raises(UserError, match=f"over the limit of {MAX_RECORD_CHARS:,} characters"):
        read(content)
    assert time.process_time() - began < 3


def test_the_size_limit_is_on_a_record_and_not_on_the_file(read):
    rows = [{"question": "q" * 1_000_000, "answer": "a"}] * 20
    assert len(read(json.dumps({"data": rows}))) == 20
