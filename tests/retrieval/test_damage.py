"""Writes that fail, and files of the cache that are cut short."""

import os
import shutil

import numpy as np
import pytest

from jaxagents.models.encoder import TextEncoder
from jaxagents.retrieval import building, faiss_search
from jaxagents.retrieval.building import build_index
from jaxagents.retrieval.files import write_array
from jaxagents.retrieval.opening import open_retriever
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage
from tests.limits import files_of_at_most
from tests.retrieval.bert_checkpoints import write_bert

PASSAGES = [Passage("", f"w{row} shared", str(row)) for row in range(200)]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return f"plain:{write_bert(tmp_path_factory.mktemp('encoder'))}"


@pytest.fixture(params=["bm25", "dense"])
def search(request, encoder, tmp_path):
    (tmp_path / "corpus.tsv").write_text("id\ttext\n" + "".join(f"{n}\tw{n}\n" for n in range(9)))
    name = encoder if request.param == "dense" else ""

    def search():
        [hits] = open_retriever(str(tmp_path / "corpus.tsv"), encoder=name).search(["w8"], 9)
        return [(hit.id, hit.score) for hit in hits]

    return search


def test_any_file_of_the_cache_that_is_cut_short_or_lost_is_rebuilt(search, cache):
    expected = search()
    files = [path for path in cache.parent.rglob("*") if path.is_file() and path.stat().st_size]
    assert len(files) >= 5
    for path in files:
        for size in (path.stat().st_size // 2, 0):
            os.truncate(path, size)
            assert search() == expected, path
        path.unlink()
        assert search() == expected, path


def test_a_stopped_build_does_not_go_on_from_files_that_were_cut_short(search, cache, monkeypatch):
    def stop(folder):
        raise KeyboardInterrupt

    expected = search()
    for pattern in ("*/vectors.npy", "*/scratch/*"):
        shutil.rmtree(cache)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(building, "_complete", stop)
            search()
        for path in cache.glob(pattern):
            os.truncate(path, path.stat().st_size // 2)
        assert search() == expected


@pytest.mark.parametrize(
    ("dense", "limit", "file"),
    [(False, 1000, "passages.jsonl"), (True, 9000, "vectors.npy")],
)
def test_a_failed_write_names_the_file_and_the_build_goes_on(dense, limit, file, encoder, tmp_path):
    model, folder = TextEncoder(encoder) if dense else None, tmp_path / "index"
    with (
        pytest.raises(UserError, match=f"{file}: File too large.*same command"),
        files_of_at_most(limit),
    ):
        build_index(PASSAGES, folder, encoder=model)
    build_index(PASSAGES, folder, encoder=model)
    assert len(open_retriever(folder).search(["shared"], 3)[0]) == 3


def test_libraries_do_not_hide_the_cause_of_a_failed_write(tmp_path):
    vectors = np.ones((9000, 8), np.float32)
    with pytest.raises(UserError, match=r"a\.npy: File too large"), files_of_at_most(9000):
        write_array(tmp_path / "a.npy", vectors)
    with pytest.raises(UserError, match="faiss: File too large"), files_of_at_most(9000):
        faiss_search.write_index(vectors, "Flat", tmp_path)
    assert list(tmp_path.iterdir()) == []
