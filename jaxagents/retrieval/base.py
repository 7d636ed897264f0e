"""Defines what every kind of search offers, and the steps that they share."""

from collections.abc import Callable, Sequence
from typing import Protocol

from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage


class Retriever(Protocol):
    """A Retriever finds the passages of one corpus that best match a query."""

    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        """Returns up to `k` hits for each query, best first. It blocks, and is thread-safe."""


def check_request(queries: Sequence[str], k: int) -> None:
    """Refuses queries that are no list of strings, and a `k` below 1."""
    # A bare string would be searched letter by letter.
    if isinstance(queries, str) or not all(isinstance(query, str) for query in queries):
        raise UserError(f"A search takes a list of strings, not {queries!r:.80}.")
    if k < 1:
        raise UserError(f"A search must ask for at least one hit, not {k}.")


def search_distinct(
    search: Callable[[list[str], int], list[list[Passage]]], queries: Sequence[str], k: int
) -> list[list[Passage]]:
    """Returns each query's hits, from one call of `search` on the distinct ones that are not blank.

    A blank query has nearest neighbours too, which would reward a policy for writing none.
    """
    check_request(queries, k)
    distinct = [query for query in dict.fromkeys(queries) if query.strip()]
    hits = dict(zip(distinct, search(distinct, k), strict=True)) if distinct else {}
    return [hits.get(query, [])[:k] for query in queries]
