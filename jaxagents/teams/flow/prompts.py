"""Holds the memory and the prompts of AgentFlow's roles, in a style for each size of model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from jaxagents.rollout.team import Team
from jaxagents.teams.prompting import END_OF_QUOTE, QUOTED_ANSWER, Options, as_turns
from jaxagents.text.prompts import trimmable
from jaxagents.tools.function_calling import Tool
from jaxagents.types.tree import Reply

CONTINUE, STOP = "CONTINUE", "STOP"
_CONTEXT_TOKENS = 24
_ANALYSIS_PREFIX = "To answer, we need"
_FULL_STOP = (".", "\n")
_HEADING = re.compile(r"^[\s*#-]*(context|sub-?goal|tool)[\s*]*:[*]*", re.I | re.M)
_EXAMPLE_STATE = """Tools:
atlas(place: str): Describes a place.
register(name: str): Says where a person was born.

Question: Which river runs through the town where Odra Venn was born?

Analysis: To answer, we need her birthplace, and then its river."""
_EXAMPLE_PLAN = """Context: The question is about Odra Venn.
Sub-goal: Find the town where Odra Venn was born.
Tool: register"""


class Plan(NamedTuple):
    """Holds the planner's next step: a tool, a sub-goal, and the facts that the step needs."""

    tool: str
    goal: str
    context: str = ""


@dataclass(frozen=True)
class Record:
    """Holds one turn in the memory. `command` is what the executor wrote for the tool."""

    tool: str
    goal: str
    command: str = ""
    result: str = ""
    planned: bool = True
    """This is False if the plan was malformed or named an unknown tool."""
    worked: bool = True
    """This is False if the tool refused the command or raised an error."""


def parse_plan(text: str) -> Plan:
    """Reads a plan from the headings Context, Sub-goal and Tool of a reply.

    The last of each heading counts, so that a reply may reason before its plan.
    """
    _, *pieces = _HEADING.split(text)
    headings = (heading.lower().replace("-", "") for heading in pieces[::2])
    sections = dict(zip(headings, map(str.strip, pieces[1::2]), strict=True))
    # Models often write the tool as a call, or say why they chose it.
    tool = re.search(r"\w[\w-]*|$", sections.get("tool", ""))
    return Plan(tool[0] if tool else "", sections.get("subgoal", ""), sections.get("context", ""))


def _request_for_a_plan(tools: Sequence[str]) -> str:
    return (
        "\n\nPlan the one next step, in three lines: Context, Sub-goal and Tool. Whoever carries "
        "it out will see only the question and your plan. Look a fact up if a tool can find it, "
        f"and do not trust memory. The tool is one of: {', '.join(tools)}."
    )


@dataclass
class Board:
    """Holds what the roles share in one episode, and builds their prompts from it.

    This is the style `full`, for a capable model, which writes its whole plan in one reply. The
    other styles override the methods in which they differ.
    """

    question: str
    tools: Mapping[str, Tool]
    result_tokens: int | None = None
    analysis: Reply | str = ""
    memory: list[Record] = field(default_factory=list)
    analyst_options: ClassVar[Options] = {"prefix": _ANALYSIS_PREFIX, "stop": "\n\n"}
    generator_options: ClassVar[Options] = {}

    def listing(self) -> str:
        """Returns the tools, as the analyst and the planner see them."""
        return "Tools:\n" + "\n".join(tool.description for tool in self.tools.values())

    def state(self) -> list[Any]:
        """Returns the question, its analysis and the memory, as parts of a prompt."""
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
        opening = f"Question: {self.question}\n\nAnalysis: {_ANALYSIS_PREFIX} "
        return [opening, trimmable(self.analysis), steps]

    def analyst(self) -> str:
        """Returns the analyst's prompt, which goes with `analyst_options`."""
        return (
            f"{self.listing()}\n\nQuestion: {self.question}\n\nDo not answer yet. Say briefly what "
            "must be found or worked out, and which tools could help."
        )

    async def plan(self, team: Team) -> Plan:
        """Asks the planner for the next step."""
        example = _EXAMPLE_STATE + _request_for_a_plan(["atlas", "register"])
        real = [self.listing(), "\n\n", self.state(), _request_for_a_plan(list(self.tools))]
        return parse_plan((await team.ask("planner", as_turns(example, _EXAMPLE_PLAN, real))).text)

    def executor(self, plan: Plan) -> list[Any]:
        """Returns the executor's prompt, which shows the plan and nothing of the memory."""
        return [
            f"Tool: {self.tools[plan.tool].description}\n\nQuestion: {self.question}\nContext: ",
            trimmable(plan.context),
            "\nSub-goal: ",
            trimmable(plan.goal),
        ]

    async def execute(self, team: Team, plan: Plan) -> str:
        """Asks the executor for the arguments of the plan's tool, and returns them as text."""
        name = self.tools[plan.tool].text_parameter
        wanted = f"`{name}`" if name else "arguments as a JSON object"
        request = f"\n\nReply with only the tool's {wanted} for this sub-goal."
        # An open code block keeps the reply from explaining itself.
        prefix = f"The {wanted}:\n```\n"
        prompt = [self.executor(plan), request]
        reply = await team.ask("executor", prompt, prefix=prefix, stop="```")
        return reply.text.removeprefix(f"{name}: ")

    def verifier(self) -> list[Any]:
        """Returns the verifier's prompt."""
        return [self.state(), f"\n\nIf these results settle the question, {STOP}. Else {CONTINUE}."]

    def generator(self) -> list[Any]:
        """Returns the generator's prompt, which goes with `generator_options`."""
        return [self.state(), "\n\nGive the final answer to the question, and nothing else."]


class Guided(Board):
    """Prompts a small pretrained model, which keeps to no format unless its reply is begun.

    The planner picks the tool and then writes the sub-goal. The context is the last result.
    """

    tool_prefix = "Next tool:"
    code_prefix = "```python\nprint("
    analyst_options: ClassVar[Options] = {"prefix": _ANALYSIS_PREFIX, "stop": _FULL_STOP}
    generator_options = QUOTED_ANSWER

    def listing(self) -> str:
        """Returns the tools without their signatures, which such a model would copy."""
        return "\n".join(f"{name}: {tool.purpose}" for name, tool in self.tools.items())

    def state(self) -> list[Any]:
        """Returns the analysis, each distinct result, and last the question."""
        results = dict.fromkeys(record.result for record in self.memory)
        lines = [[trimmable(result, self.result_tokens), "\n"] for result in results]
        return [f"We need {self.analysis}.\n", lines, f"\nQuestion: {self.question}"]

    def analyst(self) -> str:
        """Returns the tools and the question, with no instruction."""
        return f"{self.listing()}\n\nQuestion: {self.question}"

    async def plan(self, team: Team) -> Plan:
        """Asks the planner twice with one prompt: to pick a tool, and to write the sub-goal."""
        prompt = self.planner()
        names = [f" {name}" for name in self.tools]
        choice = await team.ask("planner", prompt, prefix=self.tool_prefix, choices=names)
        tool = choice.text.strip()
        goal = await team.ask("planner", prompt, prefix=self.goal_prefix(tool), stop=_FULL_STOP)
        return Plan(tool, goal.text, self.memory[-1].result if self.memory else "")

    def planner(self) -> list[Any]:
        """Returns the planner's prompt."""
        used = "".join(f"\nUsed: {record.tool}" for record in self.memory)
        return [self.listing(), "\n\n", self.state(), used, "\nWhich tool next, and what for?"]

    def goal_prefix(self, tool: str) -> str:
        """Returns the words that begin the planner's sub-goal."""
        return f"I will use {tool} to find out"

    def text_executor(self, plan: Plan) -> list[Any]:
        """Returns the executor's prompt for a tool that takes one text."""
        opening = f"{self.tools[plan.tool].purpose}\n\n{self.question}\n"
        return [opening, trimmable(plan.context, _CONTEXT_TOKENS), "\nFind out ", plan.goal, "."]

    async def execute(self, team: Team, plan: Plan) -> str:
        """Has the executor finish a JSON object, a line of Python, or a quoted text."""
        tool = self.tools[plan.tool]
        if not tool.text_parameter:
            return "{" + (await team.ask("executor", self.executor(plan), prefix="JSON: {")).text
        prompt = self.text_executor(plan)
        if tool.text_parameter == "code":
            line = await team.ask("executor", prompt, prefix=self.code_prefix, stop="\n")
            return f"print({line.text}"
        prefix = f'{tool.name.capitalize()} {tool.text_parameter}: "'
        return (await team.ask("executor", prompt, prefix=prefix, stop=END_OF_QUOTE)).text

    def generator(self) -> list[Any]:
        """Returns what is known, with no instruction."""
        return self.state()


class Terse(Guided):
    """Prompts the generated world's tiny model. Each prompt ends in the role's verb."""

    tool_prefix = ""
    analyst_options: ClassVar[Options] = {}
    generator_options: ClassVar[Options] = {}

    def state(self) -> list[Any]:
        """Returns the question and its analysis, and then a line for each turn."""
        steps = [
            ["\n", record.tool, " ", trimmable(record.goal), " ", trimmable(record.result)]
            for record in self.memory
        ]
        return [self.question, " ", self.analysis, steps]

    def analyst(self) -> str:
        """Returns the question and the verb `analyse`."""
        return f"{self.question} analyse"

    def planner(self) -> list[Any]:
        """Returns what is known and the verb `plan`."""
        return [self.state(), " plan"]

    def goal_prefix(self, tool: str) -> str:
        """Returns the tool's name and a colon."""
        return f"{tool} :"

    def executor(self, plan: Plan) -> list[Any]:
        """Returns the question, the plan and the verb `use`."""
        return [self.question, f" {plan.tool} ", trimmable(plan.goal), " use"]

    async def execute(self, team: Team, plan: Plan) -> str:
        """Returns the executor's whole reply."""
        return (await team.ask("executor", self.executor(plan))).text

    def verifier(self) -> list[Any]:
        """Returns what is known and the verb `check`."""
        return [self.state(), " check"]

    def generator(self) -> list[Any]:
        """Returns what is known and the verb `answer`."""
        return [self.state(), " answer"]


STYLES = {"full": Board, "guided": Guided, "terse": Terse}
