"""The search team's prompts, in a style for each size of model. What calls share comes first."""

from collections.abc import Sequence
from typing import Any

from jaxagents.text.prompts import trimmable
from jaxagents.types.tree import Passage


class Numbered:
    """For a capable model, which can refer to a passage by its number."""

    query_prefix = answer_prefix = ""
    query_stop: tuple[str, ...] = ()
    answer_stop: tuple[str, ...] = ()

    def labels(self, passages: Sequence[Passage]) -> list[str]:
        return [str(number + 1) for number in range(len(passages))]

    def rewriter(self, question: str, queries: int) -> list[Any]:
        return [
            f"Write up to {queries} search queries that would find the facts needed to answer the "
            f"question. Put one query on each line, and write nothing else.\n\nQuestion: {question}"
        ]

    def reranker(self, question: str, passages: Sequence[Passage]) -> list[Any]:
        return [
            "Pick the passages that help to answer the question. Reply with only their numbers, "
            f"separated by commas.\n\nQuestion: {question}\n",
            [
                [f"\n[{label}] ", trimmable(passage)]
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

    # Left to open its own reply, it chats about the task and never gets to a query.
    query_prefix = 'Search query: "'
    query_stop = ('"', "\n")

    def labels(self, passages: Sequence[Passage]) -> list[str]:
        return [" ".join((p.title or p.text).split()[:5]) for p in passages]

    def rewriter(self, question: str, queries: int) -> list[Any]:
        return [f"Write a search query with the names in this question.\n\n{question}"]

    def reranker(self, question: str, passages: Sequence[Passage]) -> list[Any]:
        return [
            f"Name the articles that the question is about.\n\nQuestion: {question}\n\nArticles:\n",
            trimmable(self.labels(passages)),
        ]


class Quoted(Numbered):
    """For a small Answerer that is not trained, and would else reply in whole sentences."""

    answer_prefix = 'The answer is "'
    answer_stop = ('"', "\n")

    def answerer(self, question: str, passages: Sequence[Passage], tokens: int | None) -> list[Any]:
        return [trimmable(passages, tokens), f"\n\nQuestion: {question}"]


class Terse(Numbered):
    """For the generated world's tiny model.

    It reads a number best just after its passage. A prompt ends in the role's verb, or what one
    role learns would spill into the others' replies.
    """

    def rewriter(self, question: str, queries: int) -> list[Any]:
        return [question, " search"]

    def reranker(self, question: str, passages: Sequence[Passage]) -> list[Any]:
        pairs = zip(passages, self.labels(passages), strict=True)
        listing = [[trimmable(passage), f" {label} "] for passage, label in pairs]
        return [listing, question, " pick"]

    def answerer(self, question: str, passages: Sequence[Passage], tokens: int | None) -> list[Any]:
        return [question, "\n", trimmable(passages, tokens), " answer"]


STYLES = {"full": Numbered(), "guided": Titled(), "quoted": Quoted(), "terse": Terse()}
