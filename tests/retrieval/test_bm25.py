import math
import random

import pytest

from jaxagents.retrieval import bm25
from jaxagents.retrieval.building import build_index
from jaxagents.retrieval.opening import open_retriever
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage

THREE = [
    Passage("Paris", "The capital of France.", "p"),
    Passage("Rome", "The capital of Italy.", "r"),
    Passage("Beyoncé", "Her album 4 sold well in 東京都, a capital.", "b"),
]


def ids(retriever, query, k=5):
    return [hit.id for hit in retriever.search([query], k)[0]]


def textbook_scores(documents, query):
    average = sum(map(len, documents)) / len(documents)
    scores = [0.0] * len(documents)
    for term in query:
        holders = sum(term in words for words in documents)
        rarity = math.log(1 + (len(documents) - holders + 0.5) / (holders + 0.5))
        for row, words in enumerate(documents):
            count = words.count(term)
            scores[row] += rarity * count / (count + 0.9 * (0.6 + 0.4 * len(words) / average))
    return scores


@pytest.mark.parametrize("on_disk", [False, True])
def test_ranks_by_the_textbook_formula(on_disk, tmp_path, monkeypatch):
    rng = random.Random(0)

    def words(most):
        return [f"w{int(200 ** rng.random())}" for _ in range(rng.randint(1, most))]

    documents = [words(20) for _ in range(150)]
    source = [Passage(d[0], " the ".join(d[1:]), str(row)) for row, d in enumerate(documents)]
    if on_disk:
        monkeypatch.setattr(bm25, "CHUNK_PASSAGES", 40)
        build_index(source, tmp_path / "index")
        source = str(tmp_path / "index")
    retriever = open_retriever(source)
    for _ in range(100):
        query, k = words(4), rng.randint(1, 12)
        scores = textbook_scores(documents, query)
        hits = retriever.search([" ".join(query)], k)[0]
        best = sorted(filter(None, scores), reverse=True)[:k]
        assert [hit.score for hit in hits] == pytest.approx(best, rel=1e-5)
        assert [scores[int(hit.id)] for hit in hits] == pytest.approx(best, rel=1e-5)


def test_three_passages_give_at_most_three_hits():
    assert ids(open_retriever(THREE), "capital", k=5) == ["p", "r", "b"]


def test_ties_go_to_the_earlier_passage():
    passages = [Passage("", f"same word{row}", str(row)) for row in range(500)]
    assert ids(open_retriever(passages), "same word400", k=4) == ["400", "0", "1", "2"]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("ROME?", ["r"]),
        ("italy", ["r"]),
        ("beyonce", ["b"]),
        ("4", ["b"]),
        ("東京", ["b"]),
        ("", []),
        ("the of", []),
        ("Berlin \ud800", []),
    ],
)
def test_only_passages_that_share_a_term_are_found(query, expected):
    assert ids(open_retriever(THREE), query) == expected


def test_a_corpus_without_terms_finds_nothing(tmp_path):
    build_index([Passage("", "the"), Passage("", "?")], tmp_path / "index")
    assert ids(open_retriever(str(tmp_path / "index")), "the cat") == []


@pytest.mark.parametrize(("queries", "k"), [("Rome", 1), ([None], 1), (["Rome"], 0)])
def test_a_malformed_request_is_refused(queries, k):
    with pytest.raises(UserError, match="A search"):
        open_retriever(THREE).search(queries, k)
