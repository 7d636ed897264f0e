"""What passes between a rollout and a sampler: ids in; ids and log-probs out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Choices:
    """A token trie over options, each closed by a terminator so that none is another's prefix."""

    options: tuple[tuple[int, ...], ...]
    count: int
    """How many different options to pick."""
    separator: int
    end: int

    def allowed(self, ids: Sequence[int]) -> tuple[int, ...]:
        """The ids that may follow `ids`. Empty once the reply is complete."""
        return self._walk(ids)[1]

    def along(self, ids: Sequence[int]) -> tuple[tuple[int, ...], ...]:
        """The ids that each token of a reply was drawn from."""
        return tuple(self.allowed(ids[:length]) for length in range(len(ids)))

    def picked(self, ids: Sequence[int]) -> tuple[int, ...]:
        return self._walk(ids)[0]

    def progress(self, ids: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The options that `ids` has picked, and its tokens after them."""
        picked = self.picked(ids)
        return picked, tuple(ids[sum(len(self.options[index]) + 1 for index in picked) :])

    def spell(self, picked: Sequence[int]) -> tuple[int, ...]:
        ids = [token for index in picked for token in (*self.options[index], self.separator)]
        return (*ids[:-1], self.end)

    def _walk(self, ids: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        picked: list[int] = []
        rest = tuple(ids)
        while len(picked) < self.count:
            terminator = self.end if len(picked) == self.count - 1 else self.separator
            paths = {
                index: (*option, terminator)
                for index, option in enumerate(self.options)
                if index not in picked
            }
            whole = next((i for i, path in paths.items() if rest[: len(path)] == path), None)
            if whole is None:
                onward = {path[len(rest)] for path in paths.values() if path[: len(rest)] == rest}
                return tuple(picked), tuple(sorted(onward))
            picked.append(whole)
            rest = rest[len(paths[whole]) :]
        return tuple(picked), ()


@dataclass(frozen=True, eq=False)
class Request:
    prompt: tuple[int, ...]
    max_tokens: int
    seed: int = 0
    temperature: float = 1.0
    """Zero is greedy."""
    weights: str = "policy"
    ignore_eos: bool = False
    choices: Choices | None = None
    stop_at: Callable[[Sequence[int]], int | None] | None = None
    """Given the ids so far, the length at which a stop string is complete, if one is."""
    family: int = 0
    """Requests of one family are likely to share a prefix, and go to the same devices."""


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    cut: bool = False


class Generator(Protocol):
    """All that a rollout needs of a sampler."""

    def submit(self, request: Request) -> None: ...

    def advance(self) -> list[tuple[Request, Completion]]:
        """Does some work on the submitted requests, and returns those that finished."""
        ...

    def reset(self) -> None:
        """Forgets all requests and cached prefixes."""
        ...
