"""Defines a task, and the tree of model calls that a team makes on it.

A call is one reply of one role. An episode is one run of the team's function, with its calls and
its reward. A tree holds the episodes of one task that share their calls before a fork.
"""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from jaxagents.types.errors import ActionError, UserError

Place = tuple[int, ...]
"""A Place says where a call or a tool's use stands in the team's program.

(2,) is the third thing that the team's function does. If that is a `team.gather`, then (2, 1, 0) is
the first thing that the gather's second child does.
"""

Allowed = tuple[int, ...] | bytes
"""Allowed holds the ids that a token was drawn from: listed, or if many, as a bit for each id."""

Status = Literal["done", "failed", "excluded"]
"""A Status says how an episode ended. `Episode` explains the three."""


@dataclass(frozen=True)
class Passage:
    """A Passage is a piece of a corpus. Two are equal if their titles and texts are.

    Attributes:
        title: The title of its document, which may be empty.
        text: Its text.
        id: Its name in the corpus.
        score: On a search hit, how well it matched the query.

    Example:
        >>> str(Passage("Paris", "It lies on the Seine."))  # This is how a prompt shows it.
        'Paris: It lies on the Seine.'
    """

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
    """A Task is one question for a team, with what a reward needs to score the result.

    The team sees `question`, `id`, `passages` and `info`. Only the reward sees the rest.

    Attributes:
        question: What the team is asked. It is the only field that is required.
        answers: The accepted answers. A single string or number stands for a tuple of one.
        id: The task's name in logs and evaluations.
        passages: The paragraphs that came with the question, distractors included.
        info: Anything else for the team, such as the options of a multiple-choice question.
        evidence: The passages that support the answer. One with no text stands for its title.
        gold: Anything else for the reward, such as hidden tests.

    Example:
        >>> task = Task("What is 6 times 7?", answers=42, info={"level": "easy"})
        >>> task.answers, task.without_gold().answers
        (('42',), ())
    """

    question: str
    answers: tuple[str, ...] = ()
    id: str = ""
    passages: tuple[Passage, ...] = ()
    info: Mapping[str, Any] = field(default_factory=dict)
    evidence: tuple[Passage, ...] = ()
    gold: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A bare string would be scored letter by letter.
        answers = (self.answers,) if isinstance(self.answers, str | int | float) else self.answers
        object.__setattr__(self, "answers", tuple(map(str, answers)))

    def without_gold(self) -> "Task":
        """Returns the task as a team sees it. Its `info` is a copy, which the team may change."""
        return Task(self.question, id=self.id, passages=self.passages, info=deepcopy(self.info))


class ToolCall(dict):
    """A ToolCall is a model's request to call a tool, with an `id`, a `name` and `arguments`.

    It is also a dict in OpenAI's form, so it can go back into a message as it is.

    Example:
        >>> call = ToolCall.of("a1", "add", {"x": 2})
        >>> call.name, call.arguments, call["function"]["arguments"]
        ('add', {'x': 2}, '{"x": 2}')
    """

    @classmethod
    def of(cls, id: str, name: str, arguments: Mapping[str, Any]) -> "ToolCall":
        """Returns a call to the tool `name`, with the arguments written as JSON."""
        function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
        return cls(id=id, type="function", function=function)

    @property
    def id(self) -> str:
        """Returns the id that the tool's result repeats as its `tool_call_id`."""
        return self["id"]

    @property
    def name(self) -> str:
        """Returns the name of the tool."""
        return self["function"]["name"]

    @property
    def arguments(self) -> dict[str, Any]:
        """Returns the arguments, parsed from their JSON into a new dict."""
        return json.loads(self["function"]["arguments"])


@dataclass(frozen=True, eq=False)
class Reply:
    """A Reply is what a role said. `str(reply)` is its text.

    Put the reply itself into a later prompt, not its text. It then keeps the ids that were
    sampled, as long as that prompt is for the same tokenizer.

    Attributes:
        text: The reply without its prefix, thinking, tool calls, stop string and outer white space.
        thinking: The thought that the model wrote before the text.
        cut: Whether it ran out of tokens.
        picked: With `choices`, the indices of those that were chosen, in order.
        ids: [tokens] Every sampled id, with the one that stopped it. An endpoint gives none.
        tool_calls: The tools that it calls, as `ToolCall`s.

    Example:
        draft = await team.ask("writer", task.question)
        if not draft.cut:
            review = await team.ask("critic", "Review this: ", draft)
    """

    text: str
    thinking: str = ""
    cut: bool = False
    picked: tuple[int, ...] = ()
    ids: tuple[int, ...] = field(default=(), repr=False)
    spoken: tuple[int, int] = field(default=(0, 0), repr=False)
    """This is the span of `ids` after the thinking and before the stop id."""
    prefix: str = field(default="", repr=False)
    """This is the text that the team wrote for the reply to go on from."""
    tokenizer: str = field(default="", repr=False)
    """This names the tokenizer, among the run's, that `ids` belong to."""
    calls: tuple[ToolCall, ...] = field(default=(), repr=False)
    """These are the tool calls. Unlike `tool_calls`, reading them never raises."""
    malformed: str = field(default="", repr=False)
    """This says what is wrong with a tool call, if anything is. Such a call stays in `text`."""

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Returns the tool calls. A malformed one is the policy's mistake: an `ActionError`."""
        if self.malformed:
            raise ActionError(f"The tool call is malformed: {self.malformed}")
        return list(self.calls)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, eq=False)
class Call:
    """A Call is one sampled reply of a role, with all that training needs to know of it.

    Episodes that fork after a call share the same object. Calls are compared and hashed by
    identity, so they serve as the keys of rewards and credit.

    Attributes:
        role: The name of the role that was asked.
        reply: What it said.
        place: Where the call stands in the team's program.
        scope: Which sub-agent made it: a tuple that is the same for all the calls of one
            `team.agent`, or of one child of a `team.gather`. It begins with its parent's scope.
        parents: The calls that it depends on directly.
        branch: A (fork, branch) pair for each fork at or before it. It is empty before any fork.
        trained: False if its weights are frozen, or if the branching rule only needs its outcome.
        weights: The name of the weights that sampled it.
        version: How many updates those weights had had.
        prompt: [prompt tokens] The prompt's ids.
        temperature: The temperature that it was sampled at.
        log_probs: [tokens] The sampler's log-probability of each of `reply.ids`.
        entropies: [tokens] The entropy of the distribution that each id was drawn from.
        allowed: [tokens] With `choices` or a grammar, the ids that each token was drawn from.
        trimmed: Whether its prompt lost trimmable text in order to fit.

    Example:
        def reward(episode, task):
            lengths = [len(call.reply.ids) for call in episode.calls if call.trained]
            return -sum(lengths) / 1000
    """

    role: str
    reply: Reply
    place: Place = ()
    parents: tuple["Call", ...] = field(default=(), repr=False)
    branch: tuple[tuple[int, int], ...] = ()
    trained: bool = True
    weights: str = "policy"
    version: int = 0
    prompt: tuple[int, ...] = field(default=(), repr=False)
    temperature: float = 1.0
    log_probs: tuple[float, ...] = field(default=(), repr=False)
    entropies: tuple[float, ...] = field(default=(), repr=False)
    allowed: tuple[Allowed, ...] = field(default=(), repr=False)
    trimmed: bool = False
    inputs: tuple = field(default=(), repr=False)
    """This is `Request.inputs`. A rerun keeps the reply only while these stay the same."""
    kept: tuple[float, ...] = field(default=(), repr=False)
    """This is `Completion.kept`: [tokens], the probability mass that top-p or top-k left."""
    routes: tuple[bytes, ...] = field(default=(), repr=False)
    """This is `Completion.routes`: the experts that the sampler chose for each token."""

    @property
    def scope(self) -> Place:
        """Returns the scope that made the call. That of the team's function is empty."""
        return self.place[:-1]


@dataclass(frozen=True, eq=False)
class ToolUse:
    """A ToolUse records one `team.use`, one search, or one step of an environment.

    Attributes:
        name: The function's name. An environment's step is named `Factory.method`.
        place: Where the use stands in the team's program.
        arguments: Its `[args, kwargs]`, as JSON text.
        result: A copy of what it returned, or None after an error.
        error: The message of its error, if it had one.
        pure: Whether a rerun of the episode may reuse the result. That is false for a step of an
            environment, and for a tool during which an agent called a model.
        secrets: The keys and passwords among its arguments, which no log may hold.

    Example:
        searches = [use for use in episode.tools if use.name == "search" and not use.error]
    """

    name: str
    place: Place
    arguments: str
    result: Any = None
    error: str = ""
    pure: bool = True
    secrets: Sequence[str] = field(default=(), repr=False)


@dataclass(frozen=True)
class Reward:
    """A Reward is what a reward function may return in place of a number.

    Attributes:
        outcome: The whole team's reward, which is also the episode's score. If it is left out, it
            is the mean of `outcomes`.
        parts: Named measures that are logged and evaluated. They do not enter the loss.
        local: Named rewards for single calls, such as a format penalty. A key is a `Call`, or a
            role's name for each call of that role, or a `Call.scope` to pay one sub-agent once.
        metric: The name of what the outcome measures. Evaluations print it beside the score.
        outcomes: In a game, each role's outcome, in place of the team's. It is keyword-only.

    Example:
        >>> Reward(1.0, parts={"f1": 0.8}, local={"writer": {"format": -0.1}}).outcome_of("writer")
        1.0
        >>> game = Reward(outcomes={"white": 1, "black": -1})
        >>> game.outcome, game.outcome_of("black")
        (0.0, -1)
    """

    outcome: float = None  # type: ignore[assignment]
    parts: Mapping[str, float] = field(default_factory=dict)
    local: Mapping[Call | str | Place, Mapping[str, float]] = field(default_factory=dict)
    metric: str = ""
    outcomes: Mapping[str, float] = field(default_factory=dict, kw_only=True)
    scored_apart: Sequence[str] = field(default=(), kw_only=True, repr=False)
    """The library lists here the roles whose sub-agents `local` has paid by their scopes."""

    def __post_init__(self) -> None:
        if self.outcome is None and isinstance(self.outcomes, Mapping) and self.outcomes:
            object.__setattr__(self, "outcome", sum(self.outcomes.values()) / len(self.outcomes))

    def outcome_of(self, role: str) -> float:
        """Returns a role's outcome: its entry in `outcomes`, or else the team's."""
        return self.outcomes.get(role, self.outcome)

    def local_to(self, call: Call) -> dict[str, float]:
        """Returns a call's local rewards by name. The call's replace its role's of that name."""
        return {**self.local.get(call.role, {}), **self.local.get(call, {})}


class Annotations(dict):
    """Annotations map calls to values that a run computes only for a credit rule that needs them.

    Reading a call that has no value raises a `UserError`, which says what the rule must declare.

    Args:
        need: The name that a rule passes to `jaxagents.needs` to get these values.
        items: The first entries, as `dict` takes them.

    Example:
        @jaxagents.needs("teacher")
        def follow_the_teacher(batch):
            return {call: batch.teacher[call] - call.log_probs for call in batch.calls}
    """

    def __init__(self, need: str, items: Any = ()) -> None:
        super().__init__(items)
        self.need = need

    def __missing__(self, key: Any) -> NoReturn:
        raise UserError(
            f"A credit rule read a {self.need} annotation that was not made. Mark the rule with "
            f'@jaxagents.needs("{self.need}"), and read only those of `batch.calls`.'
        )


@dataclass(eq=False)
class Episode:
    """An Episode is one run of the team's function on a task.

    Attributes:
        result: What the function returned.
        calls: Its model calls in the order of the program, with those shared with other episodes.
        tools: Its uses of tools and environments, as `ToolUse`s in the same order.
        reward: Its `Reward`, once it has been scored.
        status: "done"; "failed" after the policy's mistake, which never scores above "done"; or
            "excluded" after an outage, which is not trained on.
        error: Why it failed or was excluded.
        grades: For each call, a judge's score of its trajectory, from 0 to 1. They are there for a
            credit rule that needs "judge".
        counterfactuals: For each call, the outcome of a rerun with its role's replies replaced.
            They are there for a credit rule that needs "counterfactual".
        workspaces: Those that the team opened, by scope and in order. They last until it is scored.
        reported: The `Reward` that the team reported with `team.reward`, if it did.

    Example:
        def reward(episode, task):
            is_right = str(episode.result) in task.answers
            return is_right - 0.1 * len(episode.calls_of("searcher"))
    """

    result: Any = None
    calls: list[Call] = field(default_factory=list)
    tools: list[ToolUse] = field(default_factory=list)
    reward: Reward = field(default_factory=lambda: Reward(0.0))
    status: Status = "done"
    error: str = ""
    grades: Annotations = field(default_factory=lambda: Annotations("judge"), repr=False)
    counterfactuals: Annotations = field(
        default_factory=lambda: Annotations("counterfactual"), repr=False
    )
    workspaces: list[Any] = field(default_factory=list, repr=False)
    reported: Reward | None = field(default=None, repr=False)

    def calls_of(self, role: str) -> list[Call]:
        """Returns the calls of one role, in order."""
        return [call for call in self.calls if call.role == role]

    def trajectories_of(self, role: str) -> list[list[Call]]:
        """Returns a role's calls as one list for each scope, such as each subagent's subtask.

        A scope is the team's function, one `team.agent`, or one child of a `team.gather`.
        """
        trajectories: dict[Place, list[Call]] = {}
        for call in self.calls_of(role):
            trajectories.setdefault(call.scope, []).append(call)
        return list(trajectories.values())


@dataclass(eq=False)
class Tree:
    """A Tree holds the episodes that forked from one run of the team on one task.

    Attributes:
        task: The whole task, with its answers.
        episodes: One episode for each branch. They share the calls that came before their fork.
        calls: Every call of the tree, once.
        scored: The episodes that are not excluded.

    Example:
        for tree in trainer.roll_out():
            print(tree.task.question, [episode.reward.outcome for episode in tree.scored])
    """

    task: Task
    episodes: list[Episode]
    is_local: bool = field(default=True, repr=False)
    """Among several hosts, this says whether this one learns from the tree."""

    @property
    def calls(self) -> list[Call]:
        """Returns each call once, after the calls that it depends on."""
        return list(dict.fromkeys(call for episode in self.episodes for call in episode.calls))

    @property
    def scored(self) -> list[Episode]:
        """Returns the episodes that have a score, which are those that finished or failed."""
        return [episode for episode in self.episodes if episode.status != "excluded"]
