"""Plain data: a task, and the tree of model calls that a team made on it."""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from jaxagents.types.errors import ActionError, UserError

Place = tuple[int, ...]
"""Where a call stands in the team's program: its index in each enclosing scope."""
Allowed = tuple[int, ...] | bytes
"""A set of ids: listed, or if they are many, as a bit for each token."""


@dataclass(frozen=True)
class Passage:
    """A piece of a corpus. `score` is set on search hits."""

    title: str
    text: str
    id: str = field(default="", compare=False)
    score: float = field(default=0.0, compare=False)

    def __str__(self) -> str:
        return f"{self.title}: {self.text}" if self.title else self.text

    def __deepcopy__(self, memo: dict) -> "Passage":
        return self  # It cannot change, and each episode copies its search results.


@dataclass(frozen=True)
class Task:
    """One question. A team sees `question`, `id`, `passages` and `info`; a reward sees it all."""

    question: str
    answers: tuple[str, ...] = ()
    id: str = ""
    passages: tuple[Passage, ...] = ()
    """Paragraphs that came with the question, distractors included."""
    info: Mapping[str, Any] = field(default_factory=dict)
    """More for the team, such as the options of a multiple-choice question."""
    evidence: tuple[Passage, ...] = ()
    """The passages that support the answer. One with no text stands for its title."""
    gold: Mapping[str, Any] = field(default_factory=dict)
    """More for the reward, such as hidden tests."""

    def __post_init__(self) -> None:
        # A bare string would be scored letter by letter.
        answers = (self.answers,) if isinstance(self.answers, str | int | float) else self.answers
        object.__setattr__(self, "answers", tuple(map(str, answers)))

    def without_gold(self) -> "Task":
        """What a team sees. It may change its `info` without touching other episodes'."""
        return Task(self.question, id=self.id, passages=self.passages, info=deepcopy(self.info))


class ToolCall(dict):
    """In OpenAI's form, so that it can go back into a message."""

    @classmethod
    def of(cls, id: str, name: str, arguments: Mapping[str, Any]) -> "ToolCall":
        function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
        return cls(id=id, type="function", function=function)

    @property
    def id(self) -> str:
        return self["id"]

    @property
    def name(self) -> str:
        return self["function"]["name"]

    @property
    def arguments(self) -> dict[str, Any]:
        return json.loads(self["function"]["arguments"])


@dataclass(frozen=True, eq=False)
class Reply:
    """What a role said. In a later prompt for the same tokenizer, it keeps its sampled ids."""

    text: str
    """The reply without its prefix, thinking, tool calls, stop string and outer white space."""
    thinking: str = ""
    cut: bool = False
    """Whether it ran out of tokens."""
    picked: tuple[int, ...] = ()
    """With `choices`, the indices of the ones chosen, in order."""
    ids: tuple[int, ...] = field(default=(), repr=False)
    """Every sampled id, the one that stopped it included."""
    spoken: tuple[int, int] = field(default=(0, 0), repr=False)
    """The span of `ids` after the thinking and before the stop id."""
    prefix: str = field(default="", repr=False)
    tokenizer: str = field(default="", repr=False)
    """Which of the run's tokenizers `ids` are of."""
    calls: tuple[ToolCall, ...] = field(default=(), repr=False)
    malformed: str = field(default="", repr=False)
    """What is wrong with a tool call, which then stays in `text`."""

    @property
    def tool_calls(self) -> list[ToolCall]:
        """A malformed one is the policy's mistake, and raises `ActionError`."""
        if self.malformed:
            raise ActionError(f"The tool call is malformed: {self.malformed}")
        return list(self.calls)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, eq=False)
class Call:
    """One sampled reply. Episodes that fork after it share this same object."""

    role: str
    reply: Reply
    place: Place = ()
    parents: tuple["Call", ...] = field(default=(), repr=False)
    """The calls that it depends on directly."""
    branch: tuple[tuple[int, int], ...] = ()
    """(fork, branch) for each fork at or before it. Empty for a lone call before any fork."""
    trained: bool = True
    """False if its weights are frozen, or if the branching rule only needs its outcome."""
    weights: str = "policy"
    version: int = 0
    """How many updates those weights had had."""
    prompt: tuple[int, ...] = field(default=(), repr=False)
    temperature: float = 1.0
    log_probs: tuple[float, ...] = field(default=(), repr=False)
    entropies: tuple[float, ...] = field(default=(), repr=False)
    allowed: tuple[Allowed, ...] = field(default=(), repr=False)
    """With `choices` or a grammar, the ids that each token was drawn from."""
    trimmed: bool = False
    """Whether its prompt lost trimmable text in order to fit."""
    inputs: tuple = field(default=(), repr=False)
    """All that decided the reply, apart from the weights and the random key."""
    kept: tuple[float, ...] = field(default=(), repr=False)
    routes: tuple[bytes, ...] = field(default=(), repr=False)
    """These two are as in `Completion`."""


@dataclass(frozen=True, eq=False)
class ToolUse:
    name: str
    place: Place
    arguments: str
    result: Any = None
    error: str = ""
    pure: bool = True
    """False for a step of an environment."""
    secrets: Sequence[str] = field(default=(), repr=False)
    """Keys and passwords among its arguments, which no log may hold."""


@dataclass(frozen=True)
class Reward:
    """What a reward function may return in place of a number."""

    outcome: float = None  # type: ignore[assignment]
    """The team's, and its score. By default it is the mean of `outcomes`."""
    parts: Mapping[str, float] = field(default_factory=dict)
    """Measures that are logged and evaluated apart. They do not enter the loss."""
    local: Mapping[Call | str, Mapping[str, float]] = field(default_factory=dict)
    """Named rewards for one call, or for each call of a role, such as a format penalty."""
    metric: str = ""
    """What the outcome measures. Evaluations print it beside the score."""
    outcomes: Mapping[str, float] = field(default_factory=dict, kw_only=True)
    """In a game, a role's own outcome in place of the team's."""

    def __post_init__(self) -> None:
        if self.outcome is None and isinstance(self.outcomes, Mapping) and self.outcomes:
            object.__setattr__(self, "outcome", sum(self.outcomes.values()) / len(self.outcomes))

    def outcome_of(self, role: str) -> float:
        return self.outcomes.get(role, self.outcome)

    def local_to(self, call: Call) -> dict[str, float]:
        return {**self.local.get(call.role, {}), **self.local.get(call, {})}


class Annotations(dict):
    """What the run adds for the credit rules that declare a need of it."""

    def __init__(self, need: str, items: Any = ()) -> None:
        super().__init__(items)
        self.need = need

    def __missing__(self, key: Any) -> NoReturn:
        raise UserError(
            f"A credit rule read a {self.need} annotation that was not made. Mark the rule with "
            f'@jaxagents.needs("{self.need}"), and read only those of `batch.calls`.'
        )


Status = Literal["done", "failed", "excluded"]
"""Failed: the policy's mistake, which ranks last. Excluded: an outage, which is not scored."""


@dataclass(eq=False)
class Episode:
    """One run of the team's function."""

    result: Any = None
    calls: list[Call] = field(default_factory=list)
    tools: list[ToolUse] = field(default_factory=list)
    reward: Reward = field(default_factory=lambda: Reward(0.0))
    status: Status = "done"
    error: str = ""
    grades: Annotations = field(default_factory=lambda: Annotations("judge"), repr=False)
    """For each call, a judge's score of its trajectory, from 0 to 1."""
    counterfactuals: Annotations = field(
        default_factory=lambda: Annotations("counterfactual"), repr=False
    )
    """For each call, the outcome of a replay without its role."""

    def calls_of(self, role: str) -> list[Call]:
        return [call for call in self.calls if call.role == role]

    def trajectories_of(self, role: str) -> list[list[Call]]:
        """A role's calls by scope, such as each subagent's work on its subtask."""
        trajectories: dict[Place, list[Call]] = {}
        for call in self.calls_of(role):
            trajectories.setdefault(call.place[:-1], []).append(call)
        return list(trajectories.values())


@dataclass(eq=False)
class Tree:
    """The episodes that forked from one run of the team on one task."""

    task: Task
    episodes: list[Episode]

    @property
    def calls(self) -> list[Call]:
        """Each call once, after the calls that it depends on."""
        return list(dict.fromkeys(call for episode in self.episodes for call in episode.calls))

    @property
    def scored(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.status != "excluded"]
