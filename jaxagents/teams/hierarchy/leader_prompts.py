"""The Leader's conversation, in a style for each size of model."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxagents.rollout.team import Team
from jaxagents.teams.hierarchy.loop_prompts import tagged
from jaxagents.text.prompts import trimmable
from jaxagents.types.tree import Reply


class Order(NamedTuple):
    """Subtasks to send. If there are none, the indices of the reports to answer from."""

    said: Sequence[Any] = ()
    subtasks: Sequence[str] = ()
    picked: Sequence[int] = ()
    well_formed: bool = True


class Tagged:
    """For a capable model, which reasons freely and marks its orders with tags."""

    def __init__(self, question: str, width: int) -> None:
        self.width, self.reports = width, 0
        self.messages: list[dict[str, Any]] = [{"role": "user", "content": self.brief(question)}]

    def brief(self, question: str) -> str:
        return (
            "You lead Searchers, who each look one thing up and see only their own subtask. In "
            f"each reply, reason first. Then either send up to {self.width} subtasks that can be "
            "done at the same time, each as <subtask>a full question</subtask>, or finish by "
            "naming the reports that settle the question, as in <evidence>1, 3</evidence>."
            f"\n\nQuestion: {question}"
        )

    async def order(self, team: Team, may_send: bool) -> Order:
        *earlier, last = self.messages
        if not may_send:
            last = {**last, "content": [last["content"], "\n\nThe budget is spent. Finish now."]}
        reply = await team.ask("leader", [*earlier, last])
        subtasks, evidence = tagged("subtask", reply.text), tagged("evidence", reply.text)
        if may_send and 0 < len(subtasks) <= self.width and not evidence:
            return Order([reply], subtasks)
        named = [int(number) - 1 for number in re.findall(r"\d{1,9}", " ".join(evidence))]
        picked = [index for index in dict.fromkeys(named) if 0 <= index < self.reports]
        return Order(picked=picked, well_formed=0 < len(picked) == len(named) and not subtasks)

    def hear(self, order: Order, reports: Sequence[str]) -> None:
        lines = [self.line(self.reports + n, report) for n, report in enumerate(reports, 1)]
        self.reports += len(reports)
        self.messages += [
            {"role": "assistant", "content": order.said},
            {"role": "user", "content": lines},
        ]

    def line(self, number: int, report: str) -> list[Any]:
        return [f"Report {number}: ", trimmable(report or "none"), "\n"]


class Guided(Tagged):
    """For a small pretrained model. It picks a number of subtasks, and then writes each."""

    opening, pick_opening = 'A question to look up: "', "The best report is number "
    stop: tuple[str, ...] = ('"', "\n")

    def brief(self, question: str) -> str:
        return f"Question: {question}\n\nHow many things will you look up?"

    def counts(self) -> list[str]:
        return [str(count) for count in range(not self.reports, self.width + 1)]

    def labels(self) -> list[str]:
        return [str(number + 1) for number in range(self.reports)]

    async def order(self, team: Team, may_send: bool) -> Order:
        count = (
            int((await team.ask("leader", self.messages, choices=self.counts())).text)
            if may_send
            else 0
        )
        if count:
            replies: list[Reply] = await team.ask(
                "leader", self.messages, n=count, prefix=self.opening, stop=self.stop
            )
            subtasks = [reply.text for reply in replies]
            if all(subtasks):
                return Order(["\n".join(subtasks)], subtasks)
            return Order(picked=range(self.reports), well_formed=False)
        if self.reports < 2:
            return Order(picked=range(self.reports))
        reply = await team.ask(
            "leader", self.messages, prefix=self.pick_opening, choices=self.labels()
        )
        return Order(picked=reply.picked)


class Quoted(Guided):
    """For a small Leader that is not trained, and would else add its guesses to the question."""

    opening = 'I will look up the question "'


class Terse(Guided):
    """For the generated world's tiny model. It reads a number best just after its report."""

    opening, pick_opening, stop = "ask :", "pick :", ()

    def brief(self, question: str) -> str:
        return f"{question} plan"

    def line(self, number: int, report: str) -> list[Any]:
        return [trimmable(report), f" {number} "]


STYLES = {"full": Tagged, "guided": Guided, "quoted": Quoted, "terse": Terse}
