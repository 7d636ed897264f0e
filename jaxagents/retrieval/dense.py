"""Dense retrieval: passages and queries as vectors, ranked by inner product."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from jaxagents.retrieval.base import check_request
from jaxagents.retrieval.store import hits_at, searchable_text
from jaxagents.types.tree import Passage

if TYPE_CHECKING:
    from jaxagents.models.encoder import TextEncoder


class VectorSearch(Protocol):
    def nearest(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Scores and rows, each [queries, k], best first. Row -1 stands for no hit."""
        ...


class DenseRetriever:
    def __init__(
        self, passages: Sequence[Passage], encoder: "TextEncoder", vectors: VectorSearch
    ) -> None:
        self._passages = passages
        self._encoder = encoder
        self._vectors = vectors

    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        check_request(queries, k)
        # A blank query has nearest neighbours too, which would reward a policy for writing none.
        asked = [query for query in dict.fromkeys(queries) if query.strip()]
        hits = {}
        if asked:
            embedded = self._encoder.embed_queries(asked)
            scores, rows = self._vectors.nearest(embedded, min(k, len(self._passages)))
            for query, its_rows, its_scores in zip(asked, rows, scores, strict=True):
                hits[query] = hits_at(self._passages, its_rows.tolist(), its_scores.tolist())
        return [list(hits.get(query, ())) for query in queries]


def embed(passages: Sequence[Passage], encoder: "TextEncoder") -> np.ndarray:
    return encoder.embed_passages([searchable_text(passage) for passage in passages])
