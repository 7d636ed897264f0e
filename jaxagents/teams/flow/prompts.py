"""What AgentFlow's roles read and how they reply, in a style for each size of model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxagents.rollout.team import Team
from jaxagents.rollout.toolbox import Tool
from jaxagents.text.prompts import trimmable
from jaxagents.types.tree import Reply

CONTINUE, STOP = "CONTINUE", "STOP"
_CONTEXT_TOKENS = 24
_HEADING = re.compile(r"^[\s*#-]*(context|sub-?goal|tool)[\s*]*:[*]*", re.I | re.M)


class Plan(NamedTuple):
    tool: str
    goal: str
    context: str = ""


@dataclass(frozen=True)
class Record:
    """One turn in the memory."""

    tool: str
    goal: str
    command: str = ""
    result: str = ""
    planned: bool = True
    """False if the plan was malformed or named an unknown tool."""
    worked: bool = True


def parse_plan(text: str) -> Plan:
    """The last of each heading counts, so that a reply may reason before its plan."""
    _, *pieces = _HEADING.split(text)
    names = (name.lower().replace("-", "") for name in pieces[::2])
    under = dict(zip(names, map(str.strip, pieces[1::2]), strict=True))
    tool = under.get("tool", "").partition("\n")[0].strip(" .*`'\"")
    return Plan(tool, under.get("subgoal", ""), under.get("context", ""))


@dataclass
class Written:
    """For a capable model, which writes its whole plan in one reply."""

    question: str
    tools: Mapping[str, Tool]
    result_tokens: int | None = None
    analysis: Reply | str = ""
    memory: list[Record] = field(default_factory=list)

    def listing(self) -> str:
        return "Tools:\n" + "\n".join(tool.description for tool in self.tools.values())

    def known(self) -> list[Any]:
        """The question, its analysis and the memory."""
        steps = [
            [
                f"\n\nStep {number}. Tool: {record.tool[:40]}\nSub-goal: ",
                trimmable(record.goal),
                "\nCommand: ",
                trimmable(record.command),
                "\nResult: ",
                trimmable(record.result, self.result_tokens),
            ]
            for number, record in enumerate(self.memory, 1)
        ]
        return [f"Question: {self.question}\n\nAnalysis: ", trimmable(self.analysis), steps]

    async def analyse(self, team: Team) -> Reply:
        return await team.ask(
            "analyst",
            f"{self.listing()}\n\nQuestion: {self.question}\n\nDo not answer yet. Say briefly what "
            "must be found or worked out, and which tools could help.",
        )

    async def plan(self, team: Team) -> Plan:
        reply = await team.ask(
            "planner",
            [self.listing(), "\n\n", self.known()],
            "\n\nPlan the one next step. Whoever carries it out will see only the question and "
            "your plan. End your reply with these three lines:\n"
            "Context: every fact from above that the step needs\n"
            "Sub-goal: what the step must achieve\n"
            "Tool: the name of one tool",
        )
        return parse_plan(reply.text)

    def order(self, plan: Plan) -> list[Any]:
        return [
            f"Tool: {self.tools[plan.tool].description}\n\nQuestion: {self.question}\nContext: ",
            trimmable(plan.context),
            "\nSub-goal: ",
            trimmable(plan.goal),
        ]

    async def execute(self, team: Team, plan: Plan) -> str:
        name = self.tools[plan.tool].text_parameter
        wanted = f"`{name}`" if name else "arguments as a JSON object"
        request = f"\n\nReply with only the tool's {wanted} for this sub-goal."
        return (await team.ask("executor", self.order(plan), request)).text

    def verifier(self) -> list[Any]:
        return [self.known(), f"\n\nIf these results settle the question, {STOP}. Else {CONTINUE}."]

    async def generate(self, team: Team) -> Reply:
        request = "\n\nGive the final answer to the question, and nothing else."
        return await team.ask("generator", self.known(), request)


class Guided(Written):
    """For a small pretrained model, which keeps to no format unless its reply is begun for it.

    The planner picks the tool and then writes the sub-goal. The context is the last result.
    """

    tool_prefix, stop = "Next tool:", (".", "\n")

    def listing(self) -> str:
        """With no signatures, which such a model would copy into its replies."""
        return "\n".join(f"{name}: {tool.purpose}" for name, tool in self.tools.items())

    def known(self) -> list[Any]:
        results = dict.fromkeys(record.result for record in self.memory)
        lines = [[trimmable(result, self.result_tokens), "\n"] for result in results]
        return [f"We need {self.analysis}.\n", lines, f"\nQuestion: {self.question}"]

    async def analyse(self, team: Team) -> Reply:
        prompt = f"{self.listing()}\n\nQuestion: {self.question}"
        return await team.ask("analyst", prompt, prefix="To answer, we need", stop=self.stop)

    async def plan(self, team: Team) -> Plan:
        prompt = self.planner()
        names = [f" {name}" for name in self.tools]
        tool = (
            await team.ask("planner", prompt, prefix=self.tool_prefix, choices=names)
        ).text.strip()
        goal = await team.ask("planner", prompt, prefix=self.goal_prefix(tool), stop=self.stop)
        return Plan(tool, goal.text, self.memory[-1].result if self.memory else "")

    def planner(self) -> list[Any]:
        used = "".join(f"\nUsed: {record.tool}" for record in self.memory)
        return [self.listing(), "\n\n", self.known(), used, "\nWhich tool next, and what for?"]

    def goal_prefix(self, tool: str) -> str:
        return f"I will use {tool} to find out"

    async def execute(self, team: Team, plan: Plan) -> str:
        tool = self.tools[plan.tool]
        if not tool.text_parameter:
            return "{" + (await team.ask("executor", self.order(plan), prefix="JSON: {")).text
        context = trimmable(plan.context, _CONTEXT_TOKENS)
        order = [f"{tool.purpose}\n\n{self.question}\n", context, "\nFind out ", plan.goal, "."]
        if tool.text_parameter == "code":
            line = await team.ask("executor", order, prefix="```python\nprint(", stop="\n")
            return f"print({line.text}"
        opening = f'{tool.name.capitalize()} {tool.text_parameter}: "'
        return (await team.ask("executor", order, prefix=opening, stop=('"', "\n"))).text

    async def generate(self, team: Team) -> Reply:
        framing: dict[str, Any] = {"prefix": 'The answer is "', "stop": ('"', "\n")}
        return await team.ask("generator", self.known(), **framing)


class Terse(Guided):
    """For the generated world's tiny model. Each prompt ends in the role's verb."""

    tool_prefix = ""

    def known(self) -> list[Any]:
        steps = [
            ["\n", r.tool, " ", trimmable(r.goal), " ", trimmable(r.result)] for r in self.memory
        ]
        return [self.question, " ", self.analysis, steps]

    def analyst(self) -> list[Any]:
        return [self.question, " analyse"]

    async def analyse(self, team: Team) -> Reply:
        return await team.ask("analyst", self.analyst())

    def planner(self) -> list[Any]:
        return [self.known(), " plan"]

    def goal_prefix(self, tool: str) -> str:
        return f"{tool} :"

    def order(self, plan: Plan) -> list[Any]:
        return [self.question, f" {plan.tool} ", trimmable(plan.goal), " use"]

    async def execute(self, team: Team, plan: Plan) -> str:
        return (await team.ask("executor", self.order(plan))).text

    def verifier(self) -> list[Any]:
        return [self.known(), " check"]

    def generator(self) -> list[Any]:
        return [self.known(), " answer"]

    async def generate(self, team: Team) -> Reply:
        return await team.ask("generator", self.generator())


STYLES = {"full": Written, "guided": Guided, "terse": Terse}
