import gzip
import json

import pytest

from jaxagents.data.corpus import pool_passages, read_corpus
from jaxagents.data.corpus.documents import PASSAGE_WORDS
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage, Task

WANTED = [("7", 'The "Boss"', "He sings, loudly."), ("8", "Absalon", "A bishop.")]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def read(path, content=None):
    if content is not None:
        path.write_text(content, encoding="utf-8")
    return [(p.id, p.title, p.text) for p in read_corpus(str(path))]


FLASHRAG = lines(
    [
        {"id": "7", "contents": '"The ""Boss"""\nHe sings, loudly.'},
        {"id": 8, "contents": "Absalon\nA bishop."},
    ]
)
DPR = 'id\ttext\ttitle\n7\t"He sings, loudly."\t"The ""Boss"""\n8\t"A bishop."\tAbsalon\n'
BEIR = lines({"_id": i, "title": title, "text": text, "metadata": {}} for i, title, text in WANTED)


@pytest.mark.parametrize("name", ["corpus.data", "corpus.txt"])
@pytest.mark.parametrize("content", [FLASHRAG, DPR, BEIR], ids=["flashrag", "dpr", "beir"])
def test_corpus_layouts(tmp_path, name, content):
    assert read(tmp_path / name, content) == WANTED


def test_a_beir_folder_gives_its_corpus(tmp_path):
    (tmp_path / "corpus.jsonl").write_text(BEIR)
    (tmp_path / "queries.jsonl").write_text(lines([{"_id": "1", "text": "Who sings?"}]))
    assert read(tmp_path) == WANTED


def test_positions_are_kept_for_a_published_index(tmp_path, caplog):
    content = lines({"text": text} for text in ("a", "", "a"))
    assert read(tmp_path / "c", content) == [("0", "", "a"), ("1", "", ""), ("2", "", "a")]
    assert "line 2: a passage has no text" in caplog.text


def test_a_corpus_is_streamed(tmp_path):
    path = tmp_path / "corpus.gz"
    path.write_bytes(gzip.compress(BEIR.encode() * 20_000) + b"damage at the end")
    passages = read_corpus(str(path))
    assert next(passages).id == "7"
    with pytest.raises(UserError, match="damaged"):
        list(passages)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BEIR + '{"title": "x"}', "line 3: field 'text' is missing"),
        (FLASHRAG + '{"contents": null}', "line 3: field 'contents' has no value"),
        (DPR + "9\n", "line 4: field 'text' has no value"),
        (lines([{"question": "q", "answer": "a"}]), "its tasks have no paragraphs"),
    ],
)
def test_a_bad_corpus_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / "c", content)


def test_a_task_file_gives_its_distinct_paragraphs(tmp_path):
    contexts = [[["A", ["One."]], ["B", ["Two."]]], [["A", ["One."]], ["A", ["Three."]]]]
    content = lines({"question": "q", "context": context} for context in contexts)
    wanted = [("0", "A", "One."), ("1", "B", "Two."), ("2", "A", "Three.")]
    assert read(tmp_path / "c", content) == wanted


def test_pooling_keeps_the_first_seen_order():
    a, b, c = Passage("T", "a"), Passage("T", "b"), Passage("", "a")
    assert pool_passages([Task("q", passages=(b, a)), Task("r", passages=(a, c))]) == [b, a, c]


def test_markdown_is_cut_at_headings(tmp_path, caplog):
    (tmp_path / "sub").mkdir()
    (tmp_path / ".hidden.md").write_text("Not this.")
    (tmp_path / "logo.png").write_bytes(b"\x89PNG\0")
    (tmp_path / "sub" / "notes.txt").write_text("# Plain\ntext")
    (tmp_path / "guide.md").write_text(
        "---\ntitle: Guide\n---\nIntro.\n\nMore.\n## C# setup ##\n```\n# comment\n```\n"
    )
    assert read(tmp_path) == [
        ("guide.md#1", "Guide", "Intro. More."),
        ("guide.md#2", "Guide: C# setup", "``` # comment ```"),
        ("sub/notes.txt#1", "notes", "# Plain text"),
    ]
    assert "logo.png" in caplog.text


def test_long_text_is_cut_between_sentences_and_nothing_is_lost(tmp_path):
    text = " ".join(f"Sentence {n} has {'many ' * (n % 30)}words." for n in range(100))
    pieces = [piece for _, _, piece in read(tmp_path / "a.txt", text)]
    assert " ".join(pieces) == text
    assert all(piece.endswith(".") and len(piece.split()) <= PASSAGE_WORDS for piece in pieces)
    assert len(pieces) < 1.3 * len(text.split()) / PASSAGE_WORDS


def test_text_without_spaces_is_cut_too(tmp_path):
    pieces = [piece for _, _, piece in read(tmp_path / "a.txt", "山" * 250)]
    assert pieces == ["山" * 100, "山" * 100, "山" * 50]


def test_a_corpus_may_be_keyed_by_title(tmp_path):
    articles = {"Absalon": ["A bishop.", " He built."], "Oslo": "A city."}
    wanted = [("0", "Absalon", "A bishop. He built."), ("1", "Oslo", "A city.")]
    assert read(tmp_path / "c.json", json.dumps(articles)) == wanted
    many = {"Text": ["Words."], "Question": ["A query."]} | {f"T{n}": ["x"] for n in range(200)}
    assert len(read(tmp_path / "c.json", json.dumps(many))) == 202
    with pytest.raises(UserError, match="field 'text' is missing"):
        read(tmp_path / "c.json", json.dumps([{"name": "Oslo", "words": "A city."}] * 2))
