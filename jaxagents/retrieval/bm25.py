"""BM25 search over weights that were computed when the index was built.

It needs only NumPy, so a process that serves an index never claims an accelerator.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxagents.retrieval.base import check_request
from jaxagents.retrieval.files import Damaged, map_array, write_array, writing
from jaxagents.retrieval.store import hits_at
from jaxagents.types.tree import Passage

# Chinese and Japanese put no spaces between words, so each of their characters is a term.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_TERM = re.compile(f"[{_UNSPACED}]|[^\\W{_UNSPACED}]+")
_ASCII_TERM = re.compile(r"\w+", re.ASCII)
_ACCENT = re.compile("[\u0300-\u036f]")
_ARRAYS = ("starts", "rows", "weights")
_TERMS = "bm25_terms"  # As .txt it would join the corpus when the index lies among its documents.


def split_terms(text: str) -> list[str]:
    """The words of a text, without case or accents."""
    if text.isascii():
        return _ASCII_TERM.findall(text.lower())
    return _TERM.findall(_ACCENT.sub("", unicodedata.normalize("NFKD", text).casefold()))


@dataclass(frozen=True)
class Postings:
    """Term t occurs in the passages `rows[starts[t]:starts[t + 1]]`, with those `weights`."""

    terms: dict[str, int]
    starts: np.ndarray
    rows: np.ndarray
    weights: np.ndarray

    def save(self, folder: Path) -> None:
        with writing(folder / _TERMS) as file:
            file.write("\n".join(self.terms).encode())
        for name in _ARRAYS:
            write_array(folder / f"bm25_{name}.npy", getattr(self, name))

    @classmethod
    def load(cls, folder: Path) -> "Postings":
        starts, rows, weights = (map_array(folder / f"bm25_{name}.npy") for name in _ARRAYS)
        if not (folder / _TERMS).is_file():
            raise Damaged(folder / _TERMS, "it is missing")
        terms = (folder / _TERMS).read_text(encoding="utf-8", errors="replace").split()
        if len(terms) != len(starts) - 1:
            raise Damaged(folder / _TERMS, f"{len(terms)} terms, not {len(starts) - 1}")
        return cls({term: number for number, term in enumerate(terms)}, starts, rows, weights)


class Bm25Retriever:
    def __init__(self, passages: Sequence[Passage], postings: Postings) -> None:
        self._passages = passages
        self._postings = postings

    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        check_request(queries, k)
        return [self._search_one(query, k) for query in queries]

    def _search_one(self, query: str, k: int) -> list[Passage]:
        postings = self._postings
        # Stop words were never indexed, so they drop out here with the unknown words.
        terms = [postings.terms[term] for term in split_terms(query) if term in postings.terms]
        if not terms:
            return []
        scores = np.zeros(len(self._passages), np.float32)
        spans = [slice(postings.starts[term], postings.starts[term + 1]) for term in terms]
        for span in spans:
            np.add.at(scores, postings.rows[span], postings.weights[span])

        # Any k passages bound the k-th best score from below. Those of the rarest term bound it
        # closely, which leaves few rows to sort.
        holders = [postings.rows[span] for span in spans if span.stop - span.start >= k]
        if holders:
            floor = np.partition(scores[min(holders, key=len)], -k)[-k]
            rows = np.flatnonzero(scores >= floor)
        else:
            rows = np.flatnonzero(scores > 0)
        best = rows[np.argsort(-scores[rows], kind="stable")[:k]]
        return hits_at(self._passages, best.tolist(), scores[best].tolist())
