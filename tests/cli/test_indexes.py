import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from jaxagents.cli import main
from jaxagents.retrieval.opening import open_retriever
from jaxagents.types.tree import Passage
from tests.retrieval.bert_checkpoints import write_bert

CITIES = {"Paris": "The capital of France.", "Rome": "The capital of Italy.", "Bonn": "A town."}


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXAGENTS_CACHE", str(tmp_path / "cache"))
    rows = [{"id": title, "contents": f'"{title}"\n{text}'} for title, text in CITIES.items()]
    path = tmp_path / "corpus.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def run(capsys):
    def run(*words):
        assert main(list(map(str, words))) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.fixture
def index(corpus, run, tmp_path):
    [summary] = run("index", corpus, "--out", tmp_path / "index")
    assert (summary["kind"], summary["passages"]) == ("bm25", 3)
    return tmp_path / "index"


@contextmanager
def serving(index, port):
    command = [sys.executable, "-m", "jaxagents", "serve-index", index, "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline())["url"]
        finally:
            process.kill()


def test_an_index_is_searched_without_its_corpus(corpus, index, run):
    corpus.unlink()
    first, second = run("search", index, "capital of Italy")
    assert (first["title"], first["text"], second["title"]) == ("Rome", CITIES["Rome"], "Paris")
    assert first["score"] > second["score"] > 0
    assert run("search", index, "capital of Italy", "-k", 1) == [first]
    assert run("search", index, "Berlin") == []


def test_a_dense_index_finds_its_encoder_from_another_directory(corpus, run, tmp_path, monkeypatch):
    write_bert(tmp_path / "encoder")
    monkeypatch.chdir(tmp_path)
    assert run("index", corpus, "--out", "dense", "--encoder", "encoder")[0]["kind"] == "dense"
    monkeypatch.chdir(tmp_path / "dense")
    assert {hit["title"] for hit in run("search", ".", "Berlin")} == set(CITIES)


def test_the_paragraphs_of_a_task_file_are_indexed(real_data, run, tmp_path):
    run("index", real_data / "hotpotqa" / "dev.json.gz", "--out", tmp_path)
    assert len(run("search", tmp_path, "American film director")) == 5


def test_a_missing_corpus_is_named(tmp_path, capsys):
    assert main(["index", str(tmp_path / "absent.jsonl"), "--out", str(tmp_path / "out")]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "absent.jsonl" in printed.err


def test_searching_a_bm25_index_leaves_the_accelerator_alone(index):
    script = "import sys, jaxagents.cli as c; c.main(sys.argv[1:]); print('jax' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script, "search", index, "Bonn"])
    hit, imported_jax = printed.splitlines()
    assert (json.loads(hit)["title"], imported_jax) == ("Bonn", b"False")


def test_a_client_survives_the_restart_of_its_server(index):
    with serving(index, port=0) as url:
        assert httpx.URL(url).host == "127.0.0.1"
        remote = open_retriever(url)
        assert remote.search(["Rome"], 1) == [[Passage("Rome", CITIES["Rome"])]]
    with ThreadPoolExecutor() as pool:
        asked_while_down = pool.submit(remote.search, ["Paris"], 1)
        with pytest.raises(TimeoutError):
            asked_while_down.result(timeout=0.3)
        with serving(index, httpx.URL(url).port):
            assert asked_while_down.result() == [[Passage("Paris", CITIES["Paris"])]]


def test_an_index_may_lie_among_its_documents(run, tmp_path):
    (tmp_path / "notes.md").write_text("Rome is the capital of Italy.")
    first = run("index", tmp_path, "--out", tmp_path / "index")
    assert run("index", tmp_path, "--out", tmp_path / "index") == first
