"""Searches by meaning: passages and queries become vectors, which are ranked by inner product."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxagents.retrieval.base import search_distinct
from jaxagents.retrieval.store import hits_at, searchable_text
from jaxagents.types.tree import Passage

if TYPE_CHECKING:
    from jaxagents.models.encoder import TextEncoder

Nearest = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]
"""A function that takes query vectors [queries, width] and k, and finds the nearest passages.

It returns their scores and their rows, each [queries, k], best first. Row -1 stands for no hit.
"""


@dataclass(frozen=True)
class DenseRetriever:
    """Embeds queries with `encoder`, and looks their vectors up with `nearest`."""

    passages: Sequence[Passage]
    encoder: "TextEncoder"
    nearest: Nearest

    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        """Returns up to `k` hits for each query, and none for a blank one."""
        return search_distinct(self._search, queries, k)

    def _search(self, queries: list[str], k: int) -> list[list[Passage]]:
        scores, rows = self.nearest(self.encoder.embed_queries(queries), min(k, len(self.passages)))
        return [hits_at(self.passages, rows[n], scores[n]) for n in range(len(queries))]


def embed(passages: Sequence[Passage], encoder: "TextEncoder") -> np.ndarray:
    """Returns the vectors of the passages' titles and texts, [passages, width]."""
    return encoder.embed_passages([searchable_text(passage) for passage in passages])
