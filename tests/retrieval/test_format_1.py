"""Caches that version 0.1.0 wrote: one finished, and one stopped after five passages."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxagents.data.corpus import read_corpus
from jaxagents.retrieval import dense
from jaxagents.retrieval.opening import open_retriever
from tests.retrieval.bert_checkpoints import reference_vectors


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "stored"))


def assert_ranks_as_transformers(retriever):
    texts = [f"{passage.title} {passage.text}" for passage in read_corpus("corpus.jsonl")]
    query, *vectors = reference_vectors("encoder", ["cedar", *texts], normalize=False)
    scores = {int(hit.id): hit.score for hit in retriever.search(["cedar"], 12)[0]}
    np.testing.assert_allclose([scores[row] for row in range(12)], vectors @ query, atol=1e-4)


@pytest.mark.parametrize(("state", "left"), [("finished", []), ("stopped", [*range(5, 12)])])
def test_what_a_cache_holds_is_not_embedded_again(state, left, monkeypatch):
    monkeypatch.setenv("JAXAGENTS_CACHE", state)
    embed, seen = dense.embed, []
    monkeypatch.setattr(dense, "embed", lambda some, e: seen.extend(some) or embed(some, e))
    assert_ranks_as_transformers(open_retriever("corpus.jsonl", encoder="plain:encoder"))
    assert [int(passage.id) for passage in seen] == left


def test_index_folders_open():
    [bm25] = Path("finished/indexes").glob("*-bm25")
    [vectors] = Path("finished/indexes").glob("*/vectors.npy")
    assert [hit.text for hit in open_retriever(str(bm25)).search(["cedar"], 3)[0]] == ["radec 2"]
    assert_ranks_as_transformers(open_retriever(str(vectors.parent)))
