import random
import string
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import faiss
import numpy as np
import pytest

from jaxagents.models.encoder import TextEncoder
from jaxagents.retrieval import dense, exact_search
from jaxagents.retrieval.building import build_index
from jaxagents.retrieval.exact_search import ExactSearch
from jaxagents.retrieval.hosts import ALONE
from jaxagents.retrieval.opening import open_passages, open_retriever
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage
from tests.retrieval.bert_checkpoints import reference_vectors, write_bert

WORDS = ["".join(random.Random(seed).choices(string.ascii_lowercase, k=9)) for seed in range(205)]
PASSAGES = [Passage(word[:3], word[3:], str(row)) for row, word in enumerate(WORDS[:201])]
QUERIES = WORDS[201:]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return TextEncoder("e5:" + write_bert(tmp_path_factory.mktemp("models")))


@pytest.fixture(scope="module")
def other_encoder(tmp_path_factory):
    return TextEncoder("e5:" + write_bert(tmp_path_factory.mktemp("models"), seed=1))


@pytest.fixture(scope="module")
def vectors(encoder):
    texts = [f"passage: {passage.title} {passage.text}" for passage in PASSAGES]
    return reference_vectors(encoder.name.removeprefix("e5:"), texts, normalize=True)


@pytest.fixture(scope="module")
def products(encoder, vectors):
    texts = [f"query: {query}" for query in QUERIES]
    return reference_vectors(encoder.name.removeprefix("e5:"), texts, normalize=True) @ vectors.T


def assert_ranks_like(retriever, products, score_of=lambda product: product):
    for hits, expected in zip(retriever.search(QUERIES, 5), products, strict=True):
        best = np.argsort(-expected)[:5]
        assert hits == [PASSAGES[row] for row in best]
        assert [hit.score for hit in hits] == pytest.approx(score_of(expected[best]), abs=1e-4)


def publish(path, vectors, factory="Flat", metric=faiss.METRIC_INNER_PRODUCT):
    index = faiss.index_factory(vectors.shape[1], factory, metric)
    index.train(vectors)
    index.add(vectors)
    faiss.write_index(index, str(path))
    return path


@pytest.mark.parametrize(("count", "k"), [(1, 1), (3, 3), (9, 9), (203, 5), (203, 40)])
def test_sharded_search_equals_a_stable_sort(count, k):
    # Small integers tie often, and every score is below the zero of a padding row.
    rng = np.random.default_rng(count)
    vectors = rng.integers(1, 4, (count, 4)).astype(np.float32)
    queries = -rng.integers(1, 4, (35, 4)).astype(np.float32)
    scores, rows = ExactSearch(vectors).nearest(queries, k)
    products = queries @ vectors.T
    np.testing.assert_array_equal(rows, np.argsort(-products, kind="stable")[:, :k])
    np.testing.assert_array_equal(scores, -np.sort(-products)[:, :k])


def test_each_device_holds_only_its_share():
    shards = ExactSearch(np.ones((64, 4), np.float32))._vectors.addressable_shards
    assert len(shards) > 1
    assert sum(len(shard.data) for shard in shards) == 64


def test_passages_rank_as_with_transformers_and_are_embedded_once(encoder, products, monkeypatch):
    assert_ranks_like(open_retriever(PASSAGES, encoder=encoder.name), products)
    monkeypatch.setattr(dense, "embed", lambda *_: pytest.fail("embedded again"))
    assert_ranks_like(open_retriever(PASSAGES, encoder=encoder.name), products)


def test_vectors_too_large_for_the_devices_stay_on_disk(encoder, products, tmp_path, monkeypatch):
    build_index(PASSAGES, tmp_path, encoder=encoder)
    monkeypatch.setattr(exact_search, "SHARE_OF_MEMORY", 1e-12)
    assert_ranks_like(open_retriever(tmp_path), products)
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(UserError, match="pip install faiss-cpu"):
        open_retriever(tmp_path)
    monkeypatch.setattr(dense, "embed", lambda *_: pytest.fail("embedded in vain"))
    with pytest.raises(UserError, match="pip install faiss-cpu"):
        open_retriever(PASSAGES, encoder=encoder.name)


def test_a_disk_too_small_for_the_vectors_is_named_at_once(encoder, tmp_path, monkeypatch):
    almost = SimpleNamespace(free=len(PASSAGES) * encoder.width * 4 - 1)
    monkeypatch.setattr("shutil.disk_usage", lambda _: almost)
    monkeypatch.setattr(dense, "embed", lambda *_: pytest.fail("embedded in vain"))
    with pytest.raises(UserError, match="GB free"):
        build_index(PASSAGES, tmp_path, encoder=encoder)


def test_jobs_that_start_together_embed_once(encoder, products, monkeypatch):
    embed, counts = dense.embed, []
    monkeypatch.setattr(dense, "embed", lambda some, e: counts.append(len(some)) or embed(some, e))
    with ThreadPoolExecutor(3) as pool:
        for retriever in pool.map(lambda _: open_passages(PASSAGES, encoder, ALONE), range(3)):
            assert_ranks_like(retriever, products)
    assert counts == [len(PASSAGES)]


@pytest.mark.parametrize("factory", ["", "Flat"])
def test_three_passages_give_three_hits_and_a_blank_query_none(encoder, tmp_path, factory):
    build_index(PASSAGES[:3], tmp_path, encoder=encoder, faiss_factory=factory)
    hits, blank = open_retriever(tmp_path).search(["query", " "], 5)
    assert sorted(hit.id for hit in hits) == ["0", "1", "2"]
    assert blank == []


def test_a_stopped_build_embeds_only_the_rest(encoder, products, tmp_path, monkeypatch):
    size = 80 // encoder.device_count
    monkeypatch.setattr("jaxagents.retrieval.embedding.SHARD_PASSAGES_PER_DEVICE", size)
    embed, seen = dense.embed, []

    def embed_or_stop(passages, encoder):
        seen.append(passages[0].id)
        if len(seen) == 2:
            raise KeyboardInterrupt
        return embed(passages, encoder)

    monkeypatch.setattr(dense, "embed", embed_or_stop)
    with pytest.raises(KeyboardInterrupt):
        build_index(PASSAGES, tmp_path, encoder=encoder)
    build_index(PASSAGES, tmp_path, encoder=encoder)
    assert seen == ["0", "80", "80", "160"]
    assert_ranks_like(open_retriever(tmp_path), products)


def test_an_index_of_another_encoder_is_refused(encoder, other_encoder, tmp_path):
    build_index(PASSAGES, tmp_path / "dense", encoder=encoder)
    build_index(PASSAGES, tmp_path / "bm25")
    with pytest.raises(UserError, match="another encoder"):
        open_retriever(str(tmp_path / "dense"), encoder=other_encoder.name)
    with pytest.raises(UserError, match="built with BM25"):
        open_retriever(str(tmp_path / "bm25"), encoder=encoder.name)
    for wrong in (other_encoder, None):
        with pytest.raises(UserError, match="holds an index built with the encoder"):
            build_index(PASSAGES, tmp_path / "dense", encoder=wrong)


def test_a_failed_faiss_build_keeps_the_vectors(encoder, products, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="cannot build 'Nonsense'"):
        build_index(PASSAGES, tmp_path, encoder=encoder, faiss_factory="Nonsense")
    with pytest.raises(UserError, match="'IVF4096,Flat' from 201 vectors"):
        build_index(PASSAGES, tmp_path, encoder=encoder, faiss_factory="IVF4096,Flat")
    monkeypatch.setattr(dense, "embed", lambda *_: pytest.fail("embedded again"))
    build_index(PASSAGES, tmp_path, encoder=encoder, faiss_factory="IVF4,Flat")
    assert_ranks_like(open_retriever(tmp_path), products)


@pytest.mark.parametrize("factory", ["Flat", "IVF4,Flat", "HNSW16"])
def test_a_published_index_is_used_as_it_is(encoder, vectors, products, tmp_path, factory):
    path = publish(tmp_path / "published.index", vectors, factory)
    build_index(PASSAGES, tmp_path / "index", encoder=encoder, faiss_file=path)
    assert not list((tmp_path / "index").glob("vectors*"))
    assert_ranks_like(open_retriever(tmp_path / "index"), products)
    publish(path, vectors[::-1], factory)
    with pytest.raises(UserError, match="has changed"):
        open_retriever(tmp_path / "index")


def test_a_distance_scores_higher_when_nearer(encoder, vectors, products, tmp_path):
    path = publish(tmp_path / "published.index", vectors, metric=faiss.METRIC_L2)
    build_index(PASSAGES, tmp_path / "index", encoder=encoder, faiss_file=path)
    assert_ranks_like(open_retriever(tmp_path / "index"), products, lambda product: 2 * product - 2)


def test_a_published_index_that_does_not_match_is_refused(
    encoder, other_encoder, vectors, tmp_path
):
    good = publish(tmp_path / "good", vectors)
    (tmp_path / "cut").write_bytes(good.read_bytes()[:5000])
    for passages, model, path, cause in [
        (PASSAGES[:-1], encoder, good, "201 vectors, and the corpus has 200"),
        (PASSAGES[1:] + PASSAGES[:1], encoder, good, "find themselves"),
        (PASSAGES, other_encoder, good, "find themselves"),
        (PASSAGES, encoder, publish(tmp_path / "narrow", vectors[:, :8]), "have 8 numbers"),
        (PASSAGES, encoder, tmp_path / "cut", "not a whole FAISS index"),
        (PASSAGES, encoder, tmp_path / "absent", "does not exist"),
        (PASSAGES, None, good, "add --encoder"),
    ]:
        with pytest.raises(UserError, match=cause):
            build_index(passages, tmp_path / "index", encoder=model, faiss_file=path)
    assert build_index(PASSAGES, tmp_path / "index", encoder=encoder, faiss_file=good).complete


def test_an_index_that_stored_no_kind_opens_with_the_one_that_built_it(products, tmp_path):
    folder = write_bert(tmp_path / "model", architecture="BertModel")
    manifest = build_index(PASSAGES, tmp_path / "index", encoder=TextEncoder(f"e5:{folder}"))
    replace(manifest, encoder=folder).save(tmp_path / "index")
    assert_ranks_like(open_retriever(str(tmp_path / "index")), products)
    with pytest.raises(UserError, match="another encoder"):
        open_retriever(str(tmp_path / "index"), encoder=f"plain:{folder}")
