"""Defines what an engine is: it takes requests of token ids, and gives back ids and log-probs."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from jaxagents.types.tree import Allowed, Reply


@dataclass(frozen=True)
class Choices:
    """Choices restricts a reply to `count` different options, one token at a time.

    Each picked option is followed by `separator`, and the last one by `end`. So an option that is
    a prefix of another can still be told from it.

    Attributes:
        options: The token ids of each option.
        count: How many different options the reply picks.
        separator: The id between two picks.
        end: The id after the last pick.
        texts: The text of each option.

    Example:
        >>> choices = Choices(options=((5,), (5, 6), (7,)), count=1, separator=1, end=0)
        >>> choices.allowed([]), choices.allowed([5])
        ((5, 7), (0, 6))
        >>> choices.picked([5, 6, 0])
        (1,)
    """

    options: tuple[tuple[int, ...], ...]
    count: int
    separator: int
    end: int
    texts: tuple[str, ...] = field(default=(), compare=False)

    def allowed(self, ids: Sequence[int]) -> tuple[int, ...]:
        """Returns the ids that may follow `ids`. There are none once the reply is complete."""
        return self._walk(ids)[1]

    def along(self, ids: Sequence[int]) -> tuple[tuple[int, ...], ...]:
        """Returns, for each token of a reply, the ids that it was drawn from."""
        return tuple(self.allowed(ids[:length]) for length in range(len(ids)))

    def picked(self, ids: Sequence[int]) -> tuple[int, ...]:
        """Returns the indices of the options that `ids` has completed, in order."""
        return self._walk(ids)[0]

    def progress(self, ids: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the options that `ids` has picked, and the tokens of the pick that is begun."""
        picked = self.picked(ids)
        return picked, tuple(ids[sum(len(self.options[index]) + 1 for index in picked) :])

    def spell(self, picked: Sequence[int]) -> tuple[int, ...]:
        """Returns the ids of the reply that picks the options with these indices."""
        ids = [token for index in picked for token in (*self.options[index], self.separator)]
        return (*ids[:-1], self.end)

    def _walk(self, ids: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the options that `ids` has picked, and the ids that may come next."""
        picked: list[int] = []
        rest = tuple(ids)
        while len(picked) < self.count:
            terminator = self.end if len(picked) == self.count - 1 else self.separator
            paths = {
                index: (*option, terminator)
                for index, option in enumerate(self.options)
                if index not in picked
            }
            complete = next((i for i, path in paths.items() if rest[: len(path)] == path), None)
            if complete is None:
                allowed = {path[len(rest)] for path in paths.values() if path[: len(rest)] == rest}
                return tuple(picked), tuple(sorted(allowed))
            picked.append(complete)
            rest = rest[len(paths[complete]) :]
        return tuple(picked), ()


class Matcher(Protocol):
    """A Matcher follows one reply through a grammar, and says which tokens may come next.

    Example:
        bits = np.frombuffer(matcher.mask(), np.uint8)
        allowed_ids = np.flatnonzero(np.unpackbits(bits, bitorder="little"))
        matcher.take(int(rng.choice(allowed_ids)))
    """

    def mask(self) -> bytes:
        """Returns a bit for each token id, lowest first, which is set if that id may come next."""

    def take(self, token: int) -> bool:
        """Moves past a sampled token, and says whether the grammar accepted it."""


class Grammar(Protocol):
    """A Grammar restricts a reply to text that follows a JSON schema, or that calls a tool.

    Example:
        matcher = request.grammar.matcher()  # An engine makes one for each request.
    """

    def matcher(self) -> Matcher:
        """Returns a matcher that stands at the start of a new reply."""

    def along(self, ids: Sequence[int]) -> tuple[Allowed, ...]:
        """Returns, for each token of a reply, the ids that it was drawn from."""


@dataclass(frozen=True, eq=False)
class Request:
    """A Request asks an engine for one reply. Requests are compared and hashed by identity.

    Attributes:
        prompt: The prompt's token ids.
        max_tokens: The most ids that the reply may have.
        seed: The seed of the reply's random draws, of up to 64 bits.
        temperature: The sampling temperature. Zero is greedy.
        top_p: The cut of nucleus sampling. One is off.
        top_k: How many of the likeliest tokens are drawn from. Zero is off.
        weights: The name of the published weights that sample.
        role: The name of the role that is asked.
        ignore_eos: Whether the reply goes on past an end-of-sequence id.
        choices: If set, the reply is some of these options. See `Choices.allowed`.
        grammar: If set, the reply follows it. See `Grammar.matcher`.
        stop_at: If set, it takes the ids so far, and returns the length at which a stop string is
            complete, or None if none is.
        tree_index: Which tree asks. The requests of one tree are likely to share a prefix, so they
            go to the same devices.
        thinks: Whether the prompt ends inside a thought.
        trimmed: Whether the prompt lost trimmable text in order to fit.

    An engine that works in text reads these in place of `prompt`, `stop_at` and `grammar`:
        messages: A function that returns the prompt as chat messages.
        prefix: The text that `prompt` ends in, and that the reply goes on from.
        stop: The strings that end the reply.
        tools: The tools that may be called, in OpenAI's form.
        must_call: Whether the reply must call one of `tools`.
        schema: The JSON schema that the reply's text must follow, or None.

    Example:
        engine.submit(Request(prompt=(1, 504, 3575), max_tokens=16, temperature=0.0))
    """

    prompt: tuple[int, ...]
    max_tokens: int
    seed: int = 0
    temperature: float = 1.0
    weights: str = "policy"
    ignore_eos: bool = False
    choices: Choices | None = None
    stop_at: Callable[[Sequence[int]], int | None] | None = None
    tree_index: int = 0
    role: str = ""
    messages: Callable[[], list[dict[str, Any]]] = list
    prefix: str = ""
    stop: tuple[str, ...] = ()
    thinks: bool = False
    trimmed: bool = False
    top_p: float = 1.0
    top_k: int = 0
    grammar: Grammar | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    must_call: bool = False
    schema: Mapping[str, Any] | None = None

    @property
    def inputs(self) -> tuple:
        """Returns what a caller chose that decides the reply. Replays compare requests by it."""
        sampling = (self.temperature, self.top_p, self.choices, self.grammar, self.stop)
        return self.prompt, self.max_tokens, *sampling, self.tools, self.must_call, self.schema


@dataclass
class Completion:
    """A Completion is an engine's answer to one request.

    For a role that is trained, it needs `ids`, `log_probs` and `entropies`.

    Attributes:
        ids: [tokens] The sampled ids, with the one that stopped the reply.
        log_probs: [tokens] Each id's log-probability, from before any cut by top-p or top-k.
        entropies: [tokens] The entropy of the distribution that each id was drawn from.
        cut: Whether the reply ran out of tokens.
        reply: What an engine that works in text gives in place of ids. It cannot be trained on.
        error: The message of an outage. It excludes the episode, unless the prompt is found to
            cause it.
        kept: [tokens] With top-p or top-k, the probability mass that the cut left at each token.
        routes: For a mixture of experts, the experts that each layer chose for each token that
            went through the model, of the prompt and then of the reply.
        rate_limited: Whether `error` is a refusal for load, which no prompt can have caused.

    Example:
        sampled = Completion(ids=[42, 2], log_probs=[-0.7, -0.1], entropies=[1.2, 0.3])
        from_text = Completion(reply=Reply("Paris"))
        failed = Completion(error="The server is down.")
    """

    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    cut: bool = False
    reply: Reply | None = None
    error: str = ""
    kept: list[float] = field(default_factory=list)
    routes: list[bytes] = field(default_factory=list)
    rate_limited: bool = False


@runtime_checkable
class Engine(Protocol):
    """An Engine samples replies. Pass one as `train(..., engine=...)` to replace the JAX sampler.

    A rollout calls `reset`, and then `submit` and `advance` in turn until every episode has ended.
    Two more methods are optional. `cancel(request)` stops a request whose caller has left `serve`.
    `fork()`, which `rollout.lag` needs, returns a second engine with the same weights.

    Attributes:
        counts: The tokens since the last reset, under `prompt`, `decoded`, and any other kinds
            that are worth logging.

    Example:
        class AlwaysYes:  # It works in text, so its roles must be frozen.
            def __init__(self):
                self.reset()

            def reset(self):
                self.queue, self.counts = [], collections.Counter()

            def submit(self, request):
                self.queue.append(request)

            def advance(self):
                return [(self.queue.pop(), Completion(reply=Reply("yes")))]

            def publish(self, weights, base=None): ...
            def withdraw(self, names): ...
    """

    counts: Counter[str]

    def submit(self, request: Request) -> None:
        """Queues a request, and does not wait for it."""

    def advance(self) -> list[tuple[Request, Completion]]:
        """Does some work on the submitted requests, and returns those that finished."""

    def reset(self) -> None:
        """Forgets all requests, counts and cached prefixes."""

    def publish(self, weights: Mapping[str, Any], base: str | None = None) -> None:
        """Takes weights by the names that requests use. With `base`, they are adapters on it."""

    def withdraw(self, names: Sequence[str]) -> None:
        """Lets the engine free these weights. No request needs them until they are published."""
