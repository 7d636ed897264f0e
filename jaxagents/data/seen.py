"""The questions that a model's weights have seen, which no held-out score may count."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from jaxagents.data.mixing import question_key
from jaxagents.types.tree import Task

_END_OF_A_SENTENCE = re.compile(r"\n|[.?!:](?:\s+|$)")


@dataclass(frozen=True)
class SeenQuestions:
    """A set of questions, held as digests. `task in seen` tests a task, and `|` joins two sets.

    A training task is known by its whole question. A warm start has only prompts, which may wrap
    a question in instructions, so those are known by their sentences.
    """

    questions: frozenset[str] = frozenset()
    sentences: frozenset[str] = frozenset()
    """Each sentence of a prompt, and each pair of neighbouring sentences."""
    complete: bool = True
    """False if the weights have also seen questions that are no longer known."""

    @classmethod
    def of_tasks(cls, tasks: Iterable[Task]) -> "SeenQuestions":
        return cls(questions=frozenset(map(question_key, tasks)))

    @classmethod
    def of_prompts(cls, prompts: Iterable[str]) -> "SeenQuestions":
        whole, pieces = set(prompts), set[str]()
        for prompt in whole:
            sentences = _sentences(prompt)
            pieces.update(sentences, map(" ".join, pairwise(sentences)))
        return cls(frozenset(map(_key, whole)), frozenset(map(_key, pieces)))

    def __or__(self, other: "SeenQuestions") -> "SeenQuestions":
        return SeenQuestions(
            self.questions | other.questions,
            self.sentences | other.sentences,
            self.complete and other.complete,
        )

    def __contains__(self, task: Task) -> bool:
        if question_key(task) in self.questions:
            return True
        if not (self.sentences and (sentences := _sentences(task.question))):
            return False
        pieces = [" ".join(pair) for pair in pairwise(sentences)] or sentences
        return all(_key(piece) in self.sentences for piece in pieces)


def _sentences(text: str) -> list[str]:
    """Splits a text into sentences.

    A line and a label such as "Question:" count as sentences too.
    """
    return [sentence for sentence in _END_OF_A_SENTENCE.split(text) if sentence.strip()]


def _key(text: str) -> str:
    return question_key(Task(text))
