"""Plain data: a task, and the tree of model calls that a team made on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Place = tuple[int, ...]
"""Where a call stands in the team's program: its index in each enclosing scope."""


@dataclass(frozen=True)
class Passage:
    """A piece of a corpus. `score` is set on search hits."""

    title: str
    text: str
    id: str = field(default="", compare=False)
    score: float = field(default=0.0, compare=False)

    def __str__(self) -> str:
        return f"{self.title}: {self.text}" if self.title else self.text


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
        return Task(self.question, id=self.id, passages=self.passages, info=self.info)
