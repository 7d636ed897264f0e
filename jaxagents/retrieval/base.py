"""What every kind of search offers."""

from collections.abc import Sequence
from typing import Protocol

from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage


class Retriever(Protocol):
    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        """Up to `k` hits for each query, best first. It blocks, and any thread may call it."""
        ...


def check_request(queries: Sequence[str], k: int) -> None:
    # A bare string would be searched letter by letter.
    if isinstance(queries, str) or not all(isinstance(query, str) for query in queries):
        raise UserError(f"A search takes a list of strings, not {queries!r:.80}.")
    if k < 1:
        raise UserError(f"A search must ask for at least one hit, not {k}.")
