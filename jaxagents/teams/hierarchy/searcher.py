"""Runs a role that searches and reads in turn, in a growing context, and then concludes.

The Searchers of MultiAgent-OPD and the single agents of the baselines all run this loop. Its
prompts, with those of the Answerer that reads the reports, come in a style for each size of model.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from jaxagents.rollout.team import Team
from jaxagents.teams.prompting import END_OF_QUOTE, QUOTED_ANSWER, Options, as_turns
from jaxagents.text.prompts import trimmable
from jaxagents.types.tree import Passage, Reply

SEARCH = "search"
_EXAMPLE_QUESTION = "Where was Odra Venn born?"
_EXAMPLE_SEARCH = "I must look her up.\n<search>Odra Venn birthplace</search>"
_EXAMPLE_RESULT = "Odra Venn: Odra Venn is a potter who was born in Kelmar."
_EXAMPLE_ENDINGS = {
    "report": "<report>Odra Venn, a potter, was born in Kelmar.</report>",
    "answer": "<answer>Kelmar</answer>",
}


class Job(NamedTuple):
    """Says which role searches, for what, and whether it ends with a `report` or an `answer`."""

    role: str
    question: str
    ending: str = "report"


class Move(NamedTuple):
    """Holds one decision of the role. `text` is its query or its conclusion, or empty if bad."""

    reply: Reply
    is_search: bool
    text: str


class Turn(NamedTuple):
    """Holds one search of the conversation: the role's reply, and the results as it reads them."""

    reply: Reply
    results: list[Any]
    is_last_search: bool


@dataclass(frozen=True)
class Searched:
    """Holds a role's report or answer, and the hits of each search. As text, it is the former."""

    text: str
    results: Sequence[Sequence[Passage]]
    well_formed: bool

    @property
    def passages(self) -> list[Passage]:
        """Returns every passage that a search found, each once."""
        return list(dict.fromkeys(passage for hits in self.results for passage in hits))

    def __str__(self) -> str:
        return self.text


async def search_loop(
    team: Team, style: "Tagged", job: Job, searches: int, hits: int, condense: bool = False
) -> Searched:
    """Lets a role make up to `searches` searches of `hits` passages each, and returns its work.

    With `condense`, it reads the role `condenser`'s summary in place of the passages. Retrieved
    text is only ever in a prompt, so it carries no loss.
    """
    turns: list[Turn] = []
    results: list[list[Passage]] = []
    while True:
        may_search = len(results) < searches
        move = await style.move(team, job, style.conversation(job, turns), may_search)
        if not (move.is_search and move.text) or len(results) == searches:
            conclusion = "" if move.is_search else move.text
            return Searched(conclusion, results, well_formed=bool(conclusion))
        results.append(await team.search(move.text, hits))
        reading = style.listing(results[-1])
        if condense and results[-1]:
            reading = [await team.ask("condenser", style.condenser(move.text, results[-1]))]
        turns.append(Turn(move.reply, reading, is_last_search=len(results) == searches))


@dataclass(frozen=True)
class Tagged:
    """Prompts a capable model, which reasons freely and marks its action with tags.

    This is the style `full`. The other styles override the methods in which they differ.
    """

    passage_tokens: int | None = None
    answer_options: ClassVar[Options] = {}

    def brief(self, job: Job) -> list[Any]:
        """Returns the message that sets the job."""
        return ["Question: ", job.question, "\n\nBegin with a search, in <search> tags."]

    def example(self, job: Job) -> list[dict[str, Any]]:
        """Returns the messages that come before the job: the rules, and a worked example."""
        wanted = {"report": "the facts found, in a few sentences", "answer": "the answer alone"}
        rules = (
            "Find the answer to each question. In each reply, reason briefly and then do one "
            "thing. To search a library, write a query in <search> tags. When you know enough, "
            f"write {wanted[job.ending]} in <{job.ending}> tags.\n\n"
        )
        return as_turns(
            [rules, self.brief(job._replace(question=_EXAMPLE_QUESTION))],
            _EXAMPLE_SEARCH,
            self.results_message(job, Turn(Reply(""), [_EXAMPLE_RESULT], is_last_search=False)),
            f"The result names the town.\n{_EXAMPLE_ENDINGS[job.ending]}",
        )

    def conversation(self, job: Job, turns: Sequence[Turn]) -> list[dict[str, Any]]:
        """Returns the messages that the role sees after these searches."""
        messages = [*self.example(job), {"role": "user", "content": self.brief(job)}]
        for turn in turns:
            messages.append({"role": "assistant", "content": turn.reply})
            messages.append({"role": "user", "content": self.results_message(job, turn)})
        return messages

    async def move(self, team: Team, job: Job, messages: list, may_search: bool) -> Move:
        """Asks the role whether it searches or concludes, and with what text."""
        reply = await team.ask(job.role, messages, stop=(f"</{SEARCH}>", f"</{job.ending}>"))
        # The closing tag is the stop string, which the reply's text leaves out.
        *before, text = re.split(f"<({SEARCH}|{job.ending})>", reply.text)
        if reply.cut or not before:
            return Move(reply, is_search=False, text="")
        return Move(reply, before[-1] == SEARCH, text.strip())

    def listing(self, passages: Sequence[Passage]) -> list[Any]:
        """Returns a search's passages as parts of a prompt."""
        return trimmable(passages, self.passage_tokens) or ["Nothing was found."]

    def results_message(self, job: Job, turn: Turn) -> list[Any]:
        """Returns the message that gives the role a search's results, and says what it may do."""
        concluding = f"your {job.ending} in <{job.ending}> tags."
        request = f"Now write a new query in <search> tags, or {concluding}"
        if turn.is_last_search:
            request = f"No searches are left. Write {concluding}"
        return ["Results:\n", turn.results, f"\n\n{request}"]

    def condenser(self, query: str, passages: Sequence[Passage]) -> list[Any]:
        """Returns the prompt of the role that sums up a search's passages."""
        return [self.listing(passages), f"\n\nState briefly what these passages say about: {query}"]

    def evidence(self, report: Searched) -> list[Any]:
        """Returns what the Answerer sees of a Searcher's work: each best hit, and the report."""
        return [*dict.fromkeys(hits[0] for hits in report.results if hits), report.text]

    def answerer(self, question: str, evidence: Sequence[Any]) -> list[Any]:
        """Returns the Answerer's prompt, which goes with `answer_options`."""
        notes = [trimmable(evidence, self.passage_tokens), "\n\n"] if evidence else []
        return ["Reply with the answer alone, in a few words.\n\n", notes, f"Question: {question}"]


class Guided(Tagged):
    """Prompts a small pretrained model. It picks an action, and its reply is then begun for it."""

    stop: tuple[str, ...] = END_OF_QUOTE

    def brief(self, job: Job) -> list[Any]:
        """Returns the question, and the two actions to choose from."""
        return ["Question: ", job.question, f"\n\nWill you {SEARCH} or {job.ending}?"]

    def prefix(self, action: str) -> str:
        """Returns the words that begin the reply for this action."""
        return 'Search query: "' if action == SEARCH else 'The answer is "'

    async def move(self, team: Team, job: Job, messages: list, may_search: bool) -> Move:
        """Asks for the action, if there is a choice, and then in a second call for its text."""
        action = job.ending
        if may_search:
            action = (await team.ask(job.role, messages, choices=[SEARCH, job.ending])).text
        reply = await team.ask(job.role, messages, prefix=self.prefix(action), stop=self.stop)
        return Move(reply, action == SEARCH, reply.text)

    def example(self, job: Job) -> list[dict[str, Any]]:
        """Returns no example, as the reply is begun in the right form."""
        return []

    def results_message(self, job: Job, turn: Turn) -> list[Any]:
        """Returns the results alone."""
        return turn.results


class Quoted(Guided):
    """Prompts a small model that must read before any training. Its answers are begun for it."""

    answer_options = QUOTED_ANSWER

    def conversation(self, job: Job, turns: Sequence[Turn]) -> list[dict[str, Any]]:
        """Returns one message, with all results so far and then the question.

        The question comes last because the model would repeat a passage that did. With the queries
        left out, episodes that found the same passages also share a prompt.
        """
        if not turns:
            return super().conversation(job, turns)
        results = [[turn.results, "\n\n"] for turn in turns]
        return [{"role": "user", "content": [results, "Question: ", job.question]}]

    def evidence(self, report: Searched) -> list[Any]:
        """Returns each best hit, and the report as the whole sentence that it was begun as."""
        return super().evidence(replace(report, text=f'{self.prefix("report")}{report.text}".'))


class Terse(Guided):
    """Prompts the generated world's tiny model, which copies best from what it has just read."""

    stop = ()

    def brief(self, job: Job) -> list[Any]:
        """Returns the question alone."""
        return [job.question]

    def prefix(self, action: str) -> str:
        """Returns the action's name and a colon."""
        return f"{action} :"

    def listing(self, passages: Sequence[Passage]) -> list[Any]:
        """Returns the passages with the best one last."""
        return trimmable(passages[::-1])

    def condenser(self, query: str, passages: Sequence[Passage]) -> list[Any]:
        """Returns the passages and the verb `read`."""
        return [self.listing(passages), " read"]

    def evidence(self, report: Searched) -> list[Any]:
        """Returns the report alone."""
        return [report.text]

    def answerer(self, question: str, evidence: Sequence[Any]) -> list[Any]:
        """Returns the question, the evidence with its first piece last, and the verb `answer`."""
        return [question, "\n", trimmable(evidence[::-1]), " answer"]


STYLES = {"full": Tagged, "guided": Guided, "quoted": Quoted, "terse": Terse}
