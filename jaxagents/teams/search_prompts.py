"""The search team's prompts, in a style for each size of model. What calls share comes first."""

from collections.abc import Sequence
from typing import Any

from jaxagents.errors import unknown
from jaxagents.rollout.prompts import trimmable
from jaxagents.tree import Passage


class Numbered:
    """For a capable model, which can refer to a passage by its number."""

    def labels(self, passages: Sequence[Passage]) -> list[str]:
        return [str(number + 1) for number in range(len(passages))]

    def rewriter(self, question: str, queries: int) -> list[Any]:
        return [
            f"Write up to {queries} search queries that would find the facts needed to answer the "
            f"question. Put one query on each line, and write nothing else.\n\nQuestion: {question}"
        ]

    def reranker(self, question: str, passages: Sequence[Passage], tokens: int | None) -> list[Any]:
        return [
            "Pick the passages that help to answer the question. Reply with only their numbers, "
            f"separated by commas.\n\nQuestion: {question}\n",
            [
                [f"\n[{label}] ", trimmable(passage, tokens)]
                for label, passage in zip(self.labels(passages), passages, strict=True)
            ],
        ]

    def answerer(self, question: str, passages: Sequence[Passage], tokens: int | None) -> list[Any]:
        return [
            "Answer the question from the passages. Reply with the answer alone, in a few words."
            "\n\n",
            trimmable(passages, tokens),
            f"\n\nQuestion: {question}",
        ]


class Titled(Numbered):
    """For a small pretrained model, which can copy a title but not count passages."""

    def labels(self, passages: Sequence[Passage]) -> list[str]:
        return [" ".join((p.title or p.text).split()[:5]) for p in passages]

    def rewriter(self, question: str, queries: int) -> list[Any]:
        return [f"Write a search query with the names in this question.\n\n{question}"]

    def reranker(self, question: str, passages: Sequence[Passage], tokens: int | None) -> list[Any]:
        return [
            f"Name the articles that the question is about.\n\nQuestion: {question}\n\nArticles:\n",
            trimmable(passages if tokens else self.labels(passages), tokens),
        ]


class Terse(Numbered):
    """For the generated world's tiny model, which reads a number best just after its passage."""

    def rewriter(self, question: str, queries: int) -> list[Any]:
        return [question]

    def reranker(self, question: str, passages: Sequence[Passage], tokens: int | None) -> list[Any]:
        pairs = zip(passages, self.labels(passages), strict=True)
        return [question, [[" ", trimmable(p, tokens), f" {label}"] for p, label in pairs]]

    def answerer(self, question: str, passages: Sequence[Passage], tokens: int | None) -> list[Any]:
        return [question, "\n", trimmable(passages, tokens)]


_STYLES = {"numbered": Numbered(), "titled": Titled(), "terse": Terse()}


def prompts_named(name: str) -> Numbered:
    if name not in _STYLES:
        raise unknown("prompt style", name, _STYLES)
    return _STYLES[name]
