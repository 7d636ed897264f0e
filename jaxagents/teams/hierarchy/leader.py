"""Holds the Leader's side of `leader_team`: its conversation, in a style for each size of model."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxagents.rollout.team import Team
from jaxagents.teams.prompting import END_OF_QUOTE, as_turns
from jaxagents.text.prompts import trimmable

_EXAMPLE_QUESTION = "In which town was the potter who made the Heron Vase born?"
_EXAMPLE_ORDERS = (
    "I need the potter's name first.\n<subtask>Who made the Heron Vase?</subtask>",
    "Now I need her birthplace.\n<subtask>Where was Odra Venn born?</subtask>",
    "The two reports settle it.\n<evidence>1, 2</evidence>",
)
_EXAMPLE_REPORTS = ("Odra Venn made the Heron Vase.", "Odra Venn was born in Kelmar.")


class Order(NamedTuple):
    """Holds one decision of the Leader: to send `subtasks`, or else to answer from some reports."""

    message: Sequence[Any] = ()
    """This stands for the decision in the Leader's later prompts."""
    subtasks: Sequence[str] = ()
    picked: Sequence[int] = ()
    """These are the indices of the reports to answer from."""
    well_formed: bool = True


class Leader:
    """Leads with a capable model, which reasons freely and marks its orders with tags.

    One object holds the conversation of one episode. `width` is the most subtasks in a wave.
    """

    def __init__(self, question: str, width: int) -> None:
        self.width = width
        self.report_count = 0
        self.messages: list[dict[str, Any]] = [{"role": "user", "content": self.brief(question)}]

    def brief(self, question: str) -> str:
        """Returns the conversation's first message."""
        return f"Question: {question}\n\n"

    def request(self, report_count: int, may_send: bool = True) -> str:
        """Returns the end of the Leader's latest message, which says what it may do now."""
        sending = f"Send up to {self.width} questions to look up, each in <subtask> tags."
        finishing = "the numbers of the reports that settle the question, in <evidence> tags."
        if not may_send:
            return f"The budget is spent. Finish now with {finishing}"
        return f"{sending} Or finish with {finishing}" if report_count else sending

    def example(self) -> list[dict[str, Any]]:
        """Returns the messages that come before the question: the rules, and a worked example."""
        rules = (
            "You lead Searchers, who each look one thing up and see only their own subtask. "
            "Subtasks that you send together are done at the same time. In each reply, reason "
            "briefly and then either send subtasks or finish.\n\n"
        )
        turns: list[Any] = [rules + self.brief(_EXAMPLE_QUESTION) + self.request(0)]
        for number, report in enumerate(_EXAMPLE_REPORTS, 1):
            turns += [
                _EXAMPLE_ORDERS[number - 1],
                [self.line(number, report), self.request(number)],
            ]
        return as_turns(*turns, _EXAMPLE_ORDERS[-1])

    async def decide(self, team: Team, may_send: bool) -> Order:
        """Asks the Leader for its next order. It has subtasks only if it `may_send` some."""
        latest = self.messages[-1]
        latest["content"] = [latest["content"], self.request(self.report_count, may_send)]
        reply = await team.ask("leader", [*self.example(), *self.messages])
        subtasks, evidence = _in_tags("subtask", reply.text), _in_tags("evidence", reply.text)
        if may_send and 0 < len(subtasks) <= self.width and not evidence:
            return Order([reply], subtasks)
        named = [int(number) - 1 for number in re.findall(r"\d{1,9}", " ".join(evidence))]
        picked = [index for index in dict.fromkeys(named) if 0 <= index < self.report_count]
        return Order(picked=picked, well_formed=0 < len(picked) == len(named) and not subtasks)

    def add_reports(self, order: Order, reports: Sequence[str]) -> None:
        """Adds an order and its Searchers' reports to the conversation."""
        lines = [self.line(self.report_count + n, report) for n, report in enumerate(reports, 1)]
        self.report_count += len(reports)
        self.messages.append({"role": "assistant", "content": order.message})
        self.messages.append({"role": "user", "content": lines})

    def line(self, number: int, report: str) -> list[Any]:
        """Returns a report as the Leader reads it. Reports are numbered from 1."""
        return [f"Report {number}: ", trimmable(report or "none"), "\n"]


def _in_tags(tag: str, text: str) -> list[str]:
    """Returns what stands between each pair of these tags, unless it is blank."""
    return list(filter(None, map(str.strip, re.findall(f"<{tag}>(.*?)</{tag}>", text, re.S))))


class GuidedLeader(Leader):
    """Leads with a small pretrained model. It picks a number of subtasks, and then writes each."""

    subtask_prefix = 'A question to look up: "'
    pick_prefix = "The best report is number "
    stop: tuple[str, ...] = END_OF_QUOTE

    def brief(self, question: str) -> str:
        """Returns the question, and asks for the number of subtasks."""
        return f"Question: {question}\n\nHow many things will you look up?"

    def counts(self) -> list[str]:
        """Returns the numbers of subtasks to choose from. 0 is among them once it has a report."""
        return [str(count) for count in range(0 if self.report_count else 1, self.width + 1)]

    def labels(self) -> list[str]:
        """Returns the numbers of the reports so far."""
        return [str(number + 1) for number in range(self.report_count)]

    async def decide(self, team: Team, may_send: bool) -> Order:
        """Asks for a number of subtasks and then for each, or if that is 0, for the best report."""
        count = 0
        if may_send:
            count = int((await team.ask("leader", self.messages, choices=self.counts())).text)
        if count:
            replies = await team.ask(
                "leader", self.messages, n=count, prefix=self.subtask_prefix, stop=self.stop
            )
            subtasks = [reply.text for reply in replies]
            if all(subtasks):
                return Order(["\n".join(subtasks)], subtasks)
            return Order(picked=range(self.report_count), well_formed=False)
        if self.report_count < 2:
            return Order(picked=range(self.report_count))
        labels = self.labels()
        reply = await team.ask("leader", self.messages, prefix=self.pick_prefix, choices=labels)
        return Order(picked=reply.picked)


class QuotedLeader(GuidedLeader):
    """Leads with a small model that is not trained, and would else add guesses to the question."""

    subtask_prefix = 'I will look up the question "'


class TerseLeader(GuidedLeader):
    """Leads with the generated world's tiny model."""

    subtask_prefix = "ask :"
    pick_prefix = "pick :"
    stop = ()

    def brief(self, question: str) -> str:
        """Returns the question and the verb `plan`."""
        return f"{question} plan"

    def line(self, number: int, report: str) -> list[Any]:
        """Returns a report and then its number, which is where the model reads that best."""
        return [trimmable(report), f" {number} "]


LEADERS = {"full": Leader, "guided": GuidedLeader, "quoted": QuotedLeader, "terse": TerseLeader}
