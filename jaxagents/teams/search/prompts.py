"""Holds the search team's prompts, in a style for each size of model.

Text that several calls share comes first in a prompt, so that it is computed only once.
"""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from jaxagents.teams.prompting import END_OF_QUOTE, QUOTED_ANSWER, Options, as_turns
from jaxagents.text.prompts import trimmable
from jaxagents.types.tree import Passage

_LIST_MARKER = re.compile(r"^(\d{1,2}[.)]|[-*+])\s+")
_EXAMPLE_QUESTION = "Which river runs through the town where Odra Venn was born?"
_EXAMPLE_QUERIES = ("Odra Venn birthplace", "river in Odra Venn's home town")
_EXAMPLE_PASSAGES = (
    Passage("Venn Hall", "Venn Hall is a theatre."),
    Passage("Odra Venn", "Odra Venn is a potter who was born in Kelmar."),
    Passage("Kelmar", "Kelmar is a town on the river Sull."),
)


class Numbered:
    """Gives each role a plain instruction, and has the Reranker pick passages by their numbers.

    The styles override the methods in which they differ from this.
    """

    query_options: ClassVar[Options] = {}
    pick_options: ClassVar[Options] = {}
    answer_options: ClassVar[Options] = {}

    def queries_in(self, reply: str) -> list[str]:
        """Returns the queries that the Rewriter wrote, one for each line."""
        return [line.strip() for line in reply.splitlines() if line.strip()]

    def labels(self, passages: Sequence[Passage]) -> list[str]:
        """Returns the name by which the Reranker picks each passage."""
        return [str(number + 1) for number in range(len(passages))]

    def rewriter(self, question: str, queries: int) -> list[Any]:
        """Returns the Rewriter's prompt, which goes with `query_options`."""
        return [
            f"Write up to {queries} search queries that would find the facts needed to answer the "
            f"question. Put one query on each line, and write nothing else.\n\nQuestion: {question}"
        ]

    def reranker(self, question: str, passages: Sequence[Passage]) -> list[Any]:
        """Returns the Reranker's prompt."""
        pairs = zip(self.labels(passages), passages, strict=True)
        return [
            "Pick the passages that help to answer the question. Reply with only their numbers, "
            f"separated by commas.\n\nQuestion: {question}\n",
            [[f"\n[{label}] ", trimmable(passage)] for label, passage in pairs],
        ]

    def answerer(self, question: str, passages: Sequence[Passage], tokens: int | None) -> list[Any]:
        """Returns the Answerer's prompt, with at most `tokens` of each passage."""
        return [
            "Answer the question from the passages. Reply with the answer alone, in a few words.",
            ["\n\n", trimmable(passages, tokens), f"\n\nQuestion: {question}"],
        ]


class WithExamples(Numbered):
    """Prompts a capable model, with a worked example of each role's reply. This is `full`."""

    pick_options: ClassVar[Options] = {"stop": "\n"}
    answer_options: ClassVar[Options] = {"stop": "\n"}

    def queries_in(self, reply: str) -> list[str]:
        """Returns the queries without Markdown's list markers, and without a list's heading."""
        lines = [line for line in super().queries_in(reply) if not line.endswith(":")]
        return [query for line in lines if (query := _LIST_MARKER.sub("", line).strip('"`* '))]

    def rewriter(self, question: str, queries: int) -> list[Any]:
        """Returns the example, and then the question."""
        (first,) = super().rewriter(_EXAMPLE_QUESTION, queries)
        return as_turns(first, "\n".join(_EXAMPLE_QUERIES[:queries]), f"Question: {question}")

    def reranker(self, question: str, passages: Sequence[Passage]) -> list[Any]:
        """Returns the example, and then the passages. A request is heeded best at the end."""

        def request(question: str, passages: Sequence[Passage]) -> list[Any]:
            pairs = zip(self.labels(passages), passages, strict=True)
            return [
                [[f"[{label}] ", trimmable(passage), "\n"] for label, passage in pairs],
                f"\nQuestion: {question}\n\nWhich passages help to answer it? Reply with only "
                f"their numbers, from 1 to {len(passages)}, separated by commas.",
            ]

        example = request(_EXAMPLE_QUESTION, _EXAMPLE_PASSAGES)
        return as_turns(example, "2, 3", request(question, passages))

    def answerer(self, question: str, passages: Sequence[Passage], tokens: int | None) -> list[Any]:
        """Returns the example, and then the passages and the question."""
        example = super().answerer(_EXAMPLE_QUESTION, _EXAMPLE_PASSAGES[1:], None)
        return as_turns(example, "the Sull", super().answerer(question, passages, tokens))


class Titled(Numbered):
    """Prompts a small pretrained model, which can copy a title but not count passages."""

    # Left to open its own reply, it chats about the task and never gets to a query.
    query_options: ClassVar[Options] = {"prefix": 'Search query: "', "stop": END_OF_QUOTE}

    def labels(self, passages: Sequence[Passage]) -> list[str]:
        """Returns the first five words of each passage's title, or else of its text."""
        return [" ".join((passage.title or passage.text).split()[:5]) for passage in passages]

    def rewriter(self, question: str, queries: int) -> list[Any]:
        """Asks for one query, whatever the limit."""
        return [f"Write a search query with the names in this question.\n\n{question}"]

    def reranker(self, question: str, passages: Sequence[Passage]) -> list[Any]:
        """Shows the passages' labels, and none of their text."""
        return [
            f"Name the articles that the question is about.\n\nQuestion: {question}\n\nArticles:\n",
            trimmable(self.labels(passages)),
        ]


class Quoted(Numbered):
    """Begins the reply of a small untrained Answerer, which would else write whole sentences."""

    answer_options = QUOTED_ANSWER

    def answerer(self, question: str, passages: Sequence[Passage], tokens: int | None) -> list[Any]:
        """Returns the passages and the question, with no instruction."""
        return [trimmable(passages, tokens), f"\n\nQuestion: {question}"]


class Terse(Numbered):
    """Prompts the generated world's tiny model.

    A prompt ends in the role's verb, or what one role learns would spill into the others' replies.
    """

    def rewriter(self, question: str, queries: int) -> list[Any]:
        """Returns the question and the verb `search`."""
        return [question, " search"]

    def reranker(self, question: str, passages: Sequence[Passage]) -> list[Any]:
        """Puts each number just after its passage, which is where the model reads it best."""
        pairs = zip(passages, self.labels(passages), strict=True)
        listing = [[trimmable(passage), f" {label} "] for passage, label in pairs]
        return [listing, question, " pick"]

    def answerer(self, question: str, passages: Sequence[Passage], tokens: int | None) -> list[Any]:
        """Returns the question, the passages and the verb `answer`."""
        return [question, "\n", trimmable(passages, tokens), " answer"]


STYLES = {"full": WithExamples(), "guided": Titled(), "quoted": Quoted(), "terse": Terse()}
