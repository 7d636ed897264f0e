"""The prompts of a role that searches in a loop, in a style for each size of model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxagents.rollout.team import Team
from jaxagents.text.prompts import trimmable
from jaxagents.types.tree import Passage, Reply

SEARCH = "search"


class Job(NamedTuple):
    role: str
    question: Any
    ending: str
    """What it concludes with: `report` or `answer`."""


class Move(NamedTuple):
    reply: Reply
    searches: bool
    text: str
    """The query, or the conclusion."""
    well_formed: bool = True


class Turn(NamedTuple):
    said: Reply
    found: list[Any]
    last: bool
    """Whether it was the last search allowed."""


def tagged(tag: str, text: str) -> list[str]:
    """What a reply has between each pair of these tags."""
    return [
        found.strip() for found in re.findall(f"<{tag}>(.*?)</{tag}>", text, re.S) if found.strip()
    ]


@dataclass(frozen=True)
class Tagged:
    """For a capable model, which reasons freely and marks its action with tags."""

    passage_tokens: int | None = None

    def brief(self, job: Job) -> list[Any]:
        wanted = {"report": "the facts found, in a few sentences", "answer": "the answer alone"}
        return [
            "Find the answer to the question. In each reply, reason first and then do one thing. "
            "To search a library, write <search>your query</search>. When you know enough, write "
            f"<{job.ending}>{wanted[job.ending]}</{job.ending}>.\n\nQuestion: ",
            job.question,
        ]

    def conversation(self, job: Job, turns: Sequence[Turn]) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = [{"role": "user", "content": self.brief(job)}]
        for turn in turns:
            messages += [
                {"role": "assistant", "content": turn.said},
                {"role": "user", "content": self.heard(turn)},
            ]
        return messages

    async def move(self, team: Team, job: Job, messages: list, may_search: bool) -> Move:
        reply = await team.ask(job.role, messages, stop=(f"</{SEARCH}>", f"</{job.ending}>"))
        # The closing tag is the stop string, which the reply's text leaves out.
        *before, text = re.split(f"<({SEARCH}|{job.ending})>", reply.text)
        if reply.cut or not before or not text.strip():
            return Move(reply, False, "", well_formed=False)
        return Move(reply, before[-1] == SEARCH, text.strip())

    def results(self, passages: Sequence[Passage]) -> list[Any]:
        return trimmable(passages, self.passage_tokens) or ["Nothing was found."]

    def heard(self, turn: Turn) -> list[Any]:
        return ["Results:\n", turn.found, "\n\nNo searches are left." if turn.last else ""]

    def condenser(self, query: str, passages: Sequence[Passage]) -> list[Any]:
        return [self.results(passages), f"\n\nState briefly what these passages say about: {query}"]

    def evidence(self, report: str, results: Sequence[Sequence[Passage]]) -> list[Any]:
        """What an Answerer sees of one Searcher's work: each search's best hit, and the report."""
        return [*dict.fromkeys(hits[0] for hits in results if hits), report]

    def answerer(self, question: str, evidence: Sequence[Any]) -> list[Any]:
        notes = [trimmable(evidence, self.passage_tokens), "\n\n"] if evidence else []
        return ["Reply with the answer alone, in a few words.\n\n", notes, f"Question: {question}"]

    def answer_options(self) -> dict[str, Any]:
        return {}


class Guided(Tagged):
    """For a small pretrained model: it picks an action, and its reply is then begun for it."""

    stop: tuple[str, ...] = ('"', "\n")

    def brief(self, job: Job) -> list[Any]:
        return ["Question: ", job.question, f"\n\nWill you {SEARCH} or {job.ending}?"]

    def opening(self, action: str) -> str:
        return 'Search query: "' if action == SEARCH else 'The answer is "'

    async def move(self, team: Team, job: Job, messages: list, may_search: bool) -> Move:
        action = job.ending
        if may_search:
            action = (await team.ask(job.role, messages, choices=[SEARCH, job.ending])).text
        reply = await team.ask(job.role, messages, prefix=self.opening(action), stop=self.stop)
        return Move(reply, action == SEARCH, reply.text, well_formed=bool(reply.text))

    def heard(self, turn: Turn) -> list[Any]:
        return turn.found


class Quoted(Guided):
    """For a small model that must read before any training. Its answers are begun for it."""

    def conversation(self, job: Job, turns: Sequence[Turn]) -> list[dict[str, Any]]:
        """It would repeat a passage that came last, so the question does. With the queries left
        out, episodes that found the same passages also share a prompt."""
        if not turns:
            return super().conversation(job, turns)
        found = [[turn.found, "\n\n"] for turn in turns]
        return [{"role": "user", "content": [found, "Question: ", job.question]}]

    def evidence(self, report: str, results: Sequence[Sequence[Passage]]) -> list[Any]:
        return super().evidence(f'{self.opening("report")}{report}".', results)

    def answer_options(self) -> dict[str, Any]:
        return {"prefix": self.opening("answer"), "stop": self.stop}


class Terse(Guided):
    """For the generated world's tiny model. It copies best from what it has just read."""

    stop = ()

    def brief(self, job: Job) -> list[Any]:
        return [job.question]

    def opening(self, action: str) -> str:
        return f"{action} :"

    def results(self, passages: Sequence[Passage]) -> list[Any]:
        return trimmable(passages[::-1])

    def condenser(self, query: str, passages: Sequence[Passage]) -> list[Any]:
        return [self.results(passages), " read"]

    def evidence(self, report: str, results: Sequence[Sequence[Passage]]) -> list[Any]:
        return [report]

    def answerer(self, question: str, evidence: Sequence[Any]) -> list[Any]:
        return [question, "\n", trimmable(evidence[::-1]), " answer"]


STYLES = {"full": Tagged, "guided": Guided, "quoted": Quoted, "terse": Terse}
