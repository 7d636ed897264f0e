"""Tracks the questions that a model's weights have seen, which no held-out score may count."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from jaxagents.types.tree import Task

_END_OF_A_SENTENCE = re.compile(r"\n|[.?!:](?:\s+|$)")


@dataclass(frozen=True)
class SeenQuestions:
    """Holds a set of questions as digests. `task in seen` tests a task, and `|` joins two sets.

    A training task is known by its whole question. A warm start has only prompts, which may wrap
    a question in instructions, so those are known by their sentences.
    """

    questions: frozenset[str] = frozenset()
    sentences: frozenset[str] = frozenset()
    """These are each sentence of a prompt, and each pair of neighbouring sentences."""
    complete: bool = True
    """This is False if the weights have also seen questions that are no longer known."""

    @classmethod
    def of_tasks(cls, tasks: Iterable[Task]) -> "SeenQuestions":
        """Returns the questions of training tasks."""
        return cls(questions=frozenset(question_key(task.question) for task in tasks))

    @classmethod
    def of_prompts(cls, prompts: Iterable[str]) -> "SeenQuestions":
        """Returns the prompts of a warm start, each whole and by its sentences."""
        whole = set(prompts)
        pieces: set[str] = set()
        for prompt in whole:
            sentences = _sentences(prompt)
            pieces.update(sentences, map(" ".join, pairwise(sentences)))
        return cls(frozenset(map(question_key, whole)), frozenset(map(question_key, pieces)))

    def __or__(self, other: "SeenQuestions") -> "SeenQuestions":
        return SeenQuestions(
            self.questions | other.questions,
            self.sentences | other.sentences,
            self.complete and other.complete,
        )

    def __contains__(self, task: Task) -> bool:
        if question_key(task.question) in self.questions:
            return True
        if not (self.sentences and (sentences := _sentences(task.question))):
            return False
        pieces = [" ".join(pair) for pair in pairwise(sentences)] or sentences
        return all(question_key(piece) in self.sentences for piece in pieces)


def _sentences(text: str) -> list[str]:
    """Splits a text into sentences.

    A line and a label such as "Question:" count as sentences too.
    """
    return [sentence for sentence in _END_OF_A_SENTENCE.split(text) if sentence.strip()]


def question_key(question: str) -> str:
    """Returns a digest that is the same for questions that differ in case, spacing and stops."""
    text = unicodedata.normalize("NFC", question).casefold()
    # Other signs stay, since "2+3" and "2-3" are different questions.
    words = re.findall(r"\w+(?:\.\d+)?|[^\w\s.,?!'\"\u2018-\u201d]", text)
    return hashlib.sha256(ascii(words).encode()).hexdigest()[:16]
