"""Computes a corpus's BM25 weights with bm25s, and searches them.

A search needs only NumPy, so a process that serves an index never claims an accelerator. bm25s is
imported late: its import runs a JAX operation, after which `jax.distributed.initialize` fails.
"""

import itertools
import re
import unicodedata
import zipfile
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxagents.retrieval.base import check_request
from jaxagents.retrieval.files import Damaged, atomic_file, map_array, write_array
from jaxagents.retrieval.store import hits_at, searchable_text
from jaxagents.support.progress import counting
from jaxagents.types.tree import Passage

CHUNK_PASSAGES = 20_000
"""A build saves its progress after splitting this many passages into terms."""
# Pyserini's defaults, which the open-domain QA papers report with.
K1, B = 0.9, 0.4
_PASSES_OF_BM25S = 3

# Chinese and Japanese put no spaces between words, so each of their characters is a term.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_TERM = re.compile(f"[{_UNSPACED}]|[^\\W{_UNSPACED}]+")
_ASCII_TERM = re.compile(r"\w+", re.ASCII)
_ACCENT = re.compile("[\u0300-\u036f]")
_ARRAYS = ("starts", "rows", "weights")
_TERMS = "bm25_terms"  # As .txt it would join the corpus when the index lies among its documents.


def split_terms(text: str) -> list[str]:
    """Returns the words of a text, without case or accents."""
    if text.isascii():
        return _ASCII_TERM.findall(text.lower())
    return _TERM.findall(_ACCENT.sub("", unicodedata.normalize("NFKD", text).casefold()))


@dataclass(frozen=True)
class Postings:
    """Holds an inverted index: for each term, the passages that have it and its weight in each.

    The term with id t occurs in the passages `rows[starts[t]:starts[t + 1]]`.
    """

    term_ids: dict[str, int]
    starts: np.ndarray  # [terms + 1]
    rows: np.ndarray  # [postings]
    weights: np.ndarray  # [postings]

    def save(self, folder: Path) -> None:
        """Writes the `bm25_*` files of an index folder."""
        with atomic_file(folder / _TERMS) as file:
            file.write("\n".join(self.term_ids).encode())
        for name in _ARRAYS:
            write_array(folder / f"bm25_{name}.npy", getattr(self, name))

    @classmethod
    def load(cls, folder: Path) -> "Postings":
        """Reads the terms and maps the arrays. It raises `Damaged` if a file is not whole."""
        starts, rows, weights = (map_array(folder / f"bm25_{name}.npy") for name in _ARRAYS)
        if not (folder / _TERMS).is_file():
            raise Damaged(folder / _TERMS, "it is missing")
        terms = (folder / _TERMS).read_text(encoding="utf-8", errors="replace").split()
        if len(terms) != len(starts) - 1:
            raise Damaged(folder / _TERMS, f"{len(terms)} terms, not {len(starts) - 1}")
        return cls({term: term_id for term_id, term in enumerate(terms)}, starts, rows, weights)


@dataclass(frozen=True)
class Bm25Retriever:
    """Ranks passages by the sum of their weights for a query's terms."""

    passages: Sequence[Passage]
    postings: Postings

    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        """Returns up to `k` hits for each query. A hit shares a term with its query."""
        check_request(queries, k)
        return [self._search_one(query, k) for query in queries]

    def _search_one(self, query: str, k: int) -> list[Passage]:
        postings = self.postings
        # Stop words were never indexed, so they drop out here with the unknown words.
        ids = [postings.term_ids[term] for term in split_terms(query) if term in postings.term_ids]
        if not ids:
            return []
        scores = np.zeros(len(self.passages), np.float32)
        spans = [slice(postings.starts[term_id], postings.starts[term_id + 1]) for term_id in ids]
        for span in spans:
            np.add.at(scores, postings.rows[span], postings.weights[span])

        # Any k passages bound the k-th best score from below. Those of the rarest term bound it
        # closely, which leaves few rows to sort.
        rows_by_term = [postings.rows[span] for span in spans if span.stop - span.start >= k]
        if rows_by_term:
            floor = np.partition(scores[min(rows_by_term, key=len)], -k)[-k]
            rows = np.flatnonzero(scores >= floor)
        else:
            rows = np.flatnonzero(scores > 0)
        best = rows[np.argsort(-scores[rows], kind="stable")[:k]]
        return hits_at(self.passages, best, scores[best])


class _Chunk(NamedTuple):
    """Holds consecutive passages, split into terms. Passage n is `offsets[n]:offsets[n + 1]`."""

    terms: np.ndarray
    """The chunk's distinct terms, one to a line, as UTF-8 bytes."""
    numbers: np.ndarray
    """For each word of each passage, the line of `terms` that holds it."""
    offsets: np.ndarray


def postings_in_memory(passages: Sequence[Passage]) -> Postings:
    """Returns the postings of a small corpus, and writes no file."""
    chunk = _split(passages)
    return _weigh(lambda: [chunk], len(passages), lambda by: None)


def write_postings(passages: Sequence[Passage], folder: Path, scratch: Path) -> None:
    """Saves the postings in `folder`, reusing the chunks that an earlier try left in `scratch`."""
    paths = []
    with counting("Splitting into terms", len(passages)) as advance:
        for start in range(0, len(passages), CHUNK_PASSAGES):
            stop = min(start + CHUNK_PASSAGES, len(passages))
            paths.append(scratch / f"terms_{start}_{stop}.npz")
            if not zipfile.is_zipfile(paths[-1]):  # It is missing, or cut short.
                with atomic_file(paths[-1]) as file:
                    np.savez(file, **_split(passages[start:stop])._asdict())
            advance(by=stop - start)
    with counting("Weighing terms", _PASSES_OF_BM25S * len(passages)) as advance:
        _weigh(lambda: map(_load_chunk, paths), len(passages), advance).save(folder)


def _load_chunk(path: Path) -> _Chunk:
    with np.load(path, allow_pickle=False) as arrays:
        return _Chunk(**arrays)


def _split(passages: Iterable[Passage]) -> _Chunk:
    from bm25s.stopwords import STOPWORDS_EN

    is_stop_word = frozenset(STOPWORDS_EN).__contains__
    number_of: dict[str, int] = defaultdict(itertools.count().__next__)
    numbers = array("i")
    offsets = array("q", [0])
    for passage in passages:
        terms = itertools.filterfalse(is_stop_word, split_terms(searchable_text(passage)))
        numbers.extend(map(number_of.__getitem__, terms))
        offsets.append(len(numbers))
    lines = np.frombuffer("\n".join(number_of).encode(), np.uint8)
    return _Chunk(lines, np.asarray(numbers), np.asarray(offsets))


def _weigh(
    read_chunks: Callable[[], Iterable[_Chunk]], passage_count: int, advance: Callable[..., None]
) -> Postings:
    """Returns the postings of all chunks. It reads them several times, and holds one at a time."""
    import bm25s

    term_ids: dict[str, int] = defaultdict(itertools.count().__next__)
    ids_by_chunk = [
        np.array([term_ids[term] for term in chunk.terms.tobytes().decode().split()], np.int32)
        for chunk in read_chunks()
    ]
    if not term_ids:
        return Postings({}, np.zeros(1, np.int64), np.zeros(0, np.int32), np.zeros(0, np.float32))

    class Corpus:
        """Stands for bm25s's list of lists, which would take more memory than the index."""

        def __len__(self) -> int:
            return passage_count

        def __iter__(self) -> Iterator[list[int]]:
            for chunk, ids in zip(read_chunks(), ids_by_chunk, strict=True):
                words = ids[chunk.numbers]
                for start, stop in itertools.pairwise(chunk.offsets.tolist()):
                    yield words[start:stop].tolist()
                advance(by=len(chunk.offsets) - 1)

    scorer = bm25s.BM25(k1=K1, b=B, method="lucene", csc_backend="scipy")
    matrix = scorer.build_index_from_ids(list(term_ids.values()), Corpus(), show_progress=False)
    return Postings(dict(term_ids), matrix["indptr"], matrix["indices"], matrix["data"])
