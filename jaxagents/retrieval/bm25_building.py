"""Builds BM25 weights with bm25s, from terms kept on disk so that a build can resume.

bm25s is imported late: its import runs a JAX operation, after which `jax.distributed.initialize`
fails.
"""

import itertools
import zipfile
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxagents.retrieval.bm25 import Postings, split_terms
from jaxagents.retrieval.files import writing
from jaxagents.retrieval.store import searchable_text
from jaxagents.support.progress import counting
from jaxagents.types.tree import Passage

CHUNK_PASSAGES = 20_000
# Pyserini's defaults, which the open-domain QA papers report with.
K1, B = 0.9, 0.4
_PASSES_OF_BM25S = 3


@dataclass(frozen=True)
class _Chunk:
    """Some passages as numbers into the chunk's own list of terms."""

    terms: list[str]
    numbers: np.ndarray
    offsets: np.ndarray

    def save(self, path: Path) -> None:
        terms = np.frombuffer("\n".join(self.terms).encode(), np.uint8)
        with writing(path) as file:
            np.savez(file, terms=terms, numbers=self.numbers, offsets=self.offsets)

    @classmethod
    def load(cls, path: Path) -> "_Chunk":
        with np.load(path, allow_pickle=False) as saved:
            return cls(
                saved["terms"].tobytes().decode().split(), saved["numbers"], saved["offsets"]
            )


def postings_in_memory(passages: Sequence[Passage]) -> Postings:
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
                _split(passages[start:stop]).save(paths[-1])
            advance(by=stop - start)
    with counting("Weighing terms", _PASSES_OF_BM25S * len(passages)) as advance:
        postings = _weigh(lambda: map(_Chunk.load, paths), len(passages), advance)
    postings.save(folder)


def _split(passages: Iterable[Passage]) -> _Chunk:
    from bm25s.stopwords import STOPWORDS_EN

    is_stop_word = frozenset(STOPWORDS_EN).__contains__
    number_of: dict[str, int] = defaultdict(itertools.count().__next__)
    numbers, offsets = array("i"), array("q", [0])
    for passage in passages:
        terms = itertools.filterfalse(is_stop_word, split_terms(searchable_text(passage)))
        numbers.extend(map(number_of.__getitem__, terms))
        offsets.append(len(numbers))
    return _Chunk(list(number_of), np.asarray(numbers), np.asarray(offsets))


def _weigh(
    chunks: Callable[[], Iterable[_Chunk]], count: int, advance: Callable[..., None]
) -> Postings:
    import bm25s

    number_of: dict[str, int] = {}
    renumberings = [
        np.array([number_of.setdefault(term, len(number_of)) for term in chunk.terms], np.int32)
        for chunk in chunks()
    ]
    if not number_of:
        return Postings({}, np.zeros(1, np.int64), np.zeros(0, np.int32), np.zeros(0, np.float32))

    class Corpus:
        """Stands for bm25s's list of lists, which would take more memory than the index."""

        def __len__(self) -> int:
            return count

        def __iter__(self) -> Iterator[list[int]]:
            for chunk, renumbering in zip(chunks(), renumberings, strict=True):
                numbers = renumbering[chunk.numbers]
                for start, stop in itertools.pairwise(chunk.offsets.tolist()):
                    yield numbers[start:stop].tolist()
                advance(by=len(chunk.offsets) - 1)

    scorer = bm25s.BM25(k1=K1, b=B, method="lucene", csc_backend="scipy")
    matrix = scorer.build_index_from_ids(list(number_of.values()), Corpus(), show_progress=False)
    return Postings(number_of, matrix["indptr"], matrix["indices"], matrix["data"])
