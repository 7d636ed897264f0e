import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxagents.data.corpus import read_corpus
from jaxagents.retrieval import bm25, cached
from jaxagents.retrieval.building import build_index
from jaxagents.retrieval.opening import open_retriever
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage

PASSAGES = [Passage(f"Title {row}", f"word{row} shared", str(row)) for row in range(50)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write_corpus(path, text):
    path.write_text(json.dumps({"id": "0", "contents": f'"Title"\n{text}'}) + "\n")
    return str(path)


def test_any_text_comes_back_unchanged(tmp_path):
    odd = Passage('A "title"\n', "line\r\nbreaks\u2028 \\ \0 \ud800 😀 needle", "id\t1")
    build_index([*PASSAGES, odd, *PASSAGES], tmp_path / "index")
    [[hit]] = open_retriever(tmp_path / "index").search(["needle"], 3)
    assert (hit, hit.id) == (odd, odd.id)


def test_a_stopped_build_resumes_to_the_same_files(tmp_path, monkeypatch):
    monkeypatch.setattr(bm25, "CHUNK_PASSAGES", 10)
    build_index(PASSAGES, tmp_path / "unbroken")
    split, seen = bm25._split, []

    def split_or_stop(passages):
        seen.append(passages[0].id)
        if len(seen) == 3:
            raise KeyboardInterrupt
        return split(passages)

    monkeypatch.setattr(bm25, "_split", split_or_stop)
    folder = tmp_path / "resumed"
    with pytest.raises(KeyboardInterrupt):
        build_index(PASSAGES, folder)
    with pytest.raises(UserError, match="unfinished"):
        open_retriever(str(folder))
    with pytest.raises(UserError, match="another corpus"):
        build_index(PASSAGES[::-1], folder)
    build_index(PASSAGES, folder)
    assert seen == ["0", "10", "20", "20", "30", "40"]
    assert contents(folder) == contents(tmp_path / "unbroken")


def test_an_index_of_another_corpus_is_refused_and_kept(tmp_path):
    build_index(PASSAGES, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="another corpus"):
        build_index([*PASSAGES[:-1], Passage("Title 49", "word49 shares", "49")], tmp_path)
    assert contents(tmp_path) == before


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "index.json").write_text("{}")
    with pytest.raises(UserError, match="holds other files"):
        build_index(PASSAGES, tmp_path)
    assert contents(tmp_path) == {"index.json": b"{}"}


def test_a_bad_corpus_does_not_spoil_the_folder(tmp_path):
    with pytest.raises(UserError, match="no passages"):
        build_index([], tmp_path)
    assert build_index(PASSAGES, tmp_path).passages == 50


def test_builds_that_start_together_do_the_work_once(tmp_path, monkeypatch):
    split, calls = bm25._split, []
    monkeypatch.setattr(bm25, "_split", lambda chunk: calls.append(1) or split(chunk))
    with ThreadPoolExecutor(4) as pool:
        manifests = list(pool.map(lambda _: build_index(PASSAGES, tmp_path), range(4)))
    assert all(manifest.complete for manifest in manifests)
    assert len(calls) == 1


def test_another_format_is_refused(tmp_path):
    build_index(PASSAGES, tmp_path)
    (tmp_path / "index.json").write_text('{"jaxagents_index_format": 99, "new": 1}')
    with pytest.raises(UserError, match="format 99"):
        open_retriever(str(tmp_path))


@pytest.mark.parametrize(
    "name",
    ["index.json", "passages.jsonl", "passage_offsets.npy", "bm25_rows.npy", "bm25_terms"],
)
def test_a_file_that_was_cut_short_is_named(tmp_path, name):
    build_index(PASSAGES, tmp_path)
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size // 2)
    with pytest.raises(UserError, match=f"{name} is damaged"):
        open_retriever(str(tmp_path))


def test_copies_of_a_corpus_share_one_index(tmp_path, cache):
    for name in ("a.jsonl", "b.jsonl"):
        open_retriever(write_corpus(tmp_path / name, "text"))
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("hashed_below", [0, cached.HASHED_BELOW_BYTES])
@pytest.mark.parametrize("on_hub", [False, True])
def test_a_corpus_is_read_once_until_it_changes(tmp_path, monkeypatch, hashed_below, on_hub):
    monkeypatch.setattr(cached, "HASHED_BELOW_BYTES", hashed_below)
    files, readings = [write_corpus(tmp_path / "corpus.jsonl", "old")], []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: files[-1])
    monkeypatch.setattr(
        "jaxagents.data.corpus.read_corpus", lambda name: readings.append(1) or read_corpus(name)
    )
    source = "hf:owner/name/corpus.jsonl" if on_hub else files[0]
    for _ in range(2):
        assert open_retriever(source).search(["title"], 1) == [[Passage("Title", "old")]]
    assert len(readings) == 1
    before = os.stat(files[0])
    files.append(write_corpus(tmp_path / ("next.jsonl" if on_hub else "corpus.jsonl"), "new"))
    os.utime(files[-1], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert open_retriever(source).search(["title"], 1) == [[Passage("Title", "new")]]


def test_a_document_added_to_a_folder_is_found(tmp_path):
    documents = tmp_path / "documents"
    documents.mkdir()
    for name in ("first", "second"):
        (documents / f"{name}.md").write_text("Some text.")
        assert open_retriever(str(documents)).search([name], 1) == [[Passage(name, "Some text.")]]


def test_a_bad_record_leaves_nothing_in_the_cache(tmp_path, cache):
    (tmp_path / "corpus.jsonl").write_text('{"text": "fine"}\n{"text": null}\n')
    with pytest.raises(UserError, match="line 2"):
        open_retriever(str(tmp_path / "corpus.jsonl"))
    assert not list(cache.iterdir())
