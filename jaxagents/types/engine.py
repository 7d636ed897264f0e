"""The engine's protocol, and what passes through it: ids in; ids and log-probs out."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from jaxagents.types.tree import Allowed, Reply


@dataclass(frozen=True)
class Choices:
    """A token trie over options, each closed by a terminator so that none is another's prefix."""

    options: tuple[tuple[int, ...], ...]
    count: int
    """How many different options to pick."""
    separator: int
    end: int
    texts: tuple[str, ...] = field(default=(), compare=False)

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


class Matcher(Protocol):
    def mask(self) -> bytes:
        """A bit for each token, lowest first, that says whether it may come next."""

    def take(self, token: int) -> bool: ...


class Grammar(Protocol):
    def matcher(self) -> Matcher:
        """Follows one reply."""

    def along(self, ids: Sequence[int]) -> tuple[Allowed, ...]:
        """What each token of a reply was drawn from."""


@dataclass(frozen=True, eq=False)
class Request:
    """One call, as an engine gets it."""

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
    tree_index: int = 0
    """Requests of one tree are likely to share a prefix, and go to the same devices."""
    role: str = ""
    messages: Callable[[], list[dict[str, Any]]] = list
    """Gives the prompt as chat messages, for an engine that works in text."""
    prefix: str = ""
    """The text that `prompt` ends in, and that the reply goes on from."""
    stop: tuple[str, ...] = ()
    thinks: bool = False
    """Whether the prompt ends inside a thought."""
    trimmed: bool = False
    top_p: float = 1.0
    top_k: int = 0
    """Zero is off."""
    grammar: Grammar | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    """Those that may be called, in OpenAI's form."""
    must_call: bool = False
    schema: Mapping[str, Any] | None = None
    """For an engine that works in text. One that works in ids has them all in `grammar`."""

    @property
    def inputs(self) -> tuple:
        """All that decides the reply, apart from the weights and the seed."""
        drawing = (self.temperature, self.top_p, self.choices, self.grammar, self.stop)
        return self.prompt, self.max_tokens, *drawing, self.tools, self.must_call, self.schema


@dataclass
class Completion:
    """What an engine sampled: for each id, its log-prob and the entropy that it was drawn from."""

    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    cut: bool = False
    reply: Reply | None = None
    """An engine that works in text gives this in place of ids. Such a call cannot be trained."""
    error: str = ""
    """An outage. Unless the prompt is found to cause it, it excludes the episode."""
    kept: list[float] = field(default_factory=list)
    """With top-p or top-k, the probability that each cut left. Log-probs are from before it."""
    routes: list[bytes] = field(default_factory=list)
    """For each token of the prompt and the reply that was fed, its experts in each layer."""
    rate_limited: bool = False
    """Whether the `error` is a refusal for the service's load, which no prompt can have caused."""


@runtime_checkable
class Engine(Protocol):
    """What samples replies: the JAX sampler, an endpoint, or a script in a test."""

    counts: Counter[str]
    """Tokens since the last reset: `prompt`, `decoded`, and any other kinds worth logging."""

    def submit(self, request: Request) -> None:
        """Queues a request, and does not wait for it."""

    def advance(self) -> list[tuple[Request, Completion]]:
        """Does some work on the submitted requests, and returns those that finished."""

    def reset(self) -> None:
        """Forgets all requests, counts and cached prefixes."""

    def publish(self, weights: Mapping[str, Any], base: str | None = None) -> None:
        """Takes weights by the names that requests use. With `base`, they are adapters on it."""

    def withdraw(self, names: Sequence[str]) -> None:
        """May free these weights, as no request needs them until they are published again."""
