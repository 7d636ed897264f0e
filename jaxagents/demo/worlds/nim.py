"""Games of Nim. Every split has the same piles, and its own seeds for a random opponent."""

from jaxagents.types.tree import Task

_PILES = range(5, 15)
_GAMES = {"train": range(200), "test": range(200, 400), "tune": range(400, 600)}
WORDS = ["stones", *map(str, _PILES)]


def tasks(split: str) -> list[Task]:
    """Returns 200 games, in which the two sides take turns to move first."""
    return [
        Task(f"game {n}", id=str(n), info={"stones": _PILES[n // 2 % len(_PILES)], "first": n % 2})
        for n in _GAMES[split]
    ]
