from typing import Literal

import pytest

from jaxagents import ActionError, Task, UserError
from jaxagents.tools.function_calling import Tool
from tests.scripted import roll


def convert(
    amount: float, unit: Literal["km", "mi"], json: bool = False, *, digits: int = 1
) -> float:
    """Converts a distance."""
    return round(amount * (1.609 if unit == "km" else 1 / 1.609), digits)


def test_a_description_and_checks_come_from_the_function():
    tool = Tool(convert, {"digits": 2})
    assert tool.description == (
        "convert(amount: float, unit: Literal['km', 'mi'], json: bool = False): "
        "Converts a distance."
    )
    arguments = tool.parse('```json\n{"amount": "3", "unit": "km"}\n``` Done.')
    assert arguments == {"amount": 3.0, "unit": "km", "json": False}
    assert tool.function(**arguments) == 4.83


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"amount": 3}', "unit: Field required"),
        ('{"amount": "far", "unit": "km"}', "amount: .*number"),
        ('{"amount": 3, "unit": "km", "digits": 9}', "digits: Extra"),
        ("__import__('os')", "not a JSON object"),
        ("[" * 10**5, "not a JSON object"),
    ],
    ids=range(5),
)
def test_bad_arguments_are_the_models_mistake(text, cause):
    with pytest.raises(ActionError, match=cause):
        Tool(convert, {}).parse(text)


def test_a_function_that_cannot_be_described_is_refused():
    def untyped(x):
        """Has no type."""

    for function, options, cause in (
        (untyped, {}, "plain type"),
        (lambda: 1, {}, "docstring"),
        (convert, {"digit": 1}, "Did you mean 'tool_options.convert.digits'"),
    ):
        with pytest.raises(UserError, match=cause):
            Tool(function, options)


def test_a_tool_may_take_the_team_and_a_task_without_gold(chat):
    async def consult(team, task, topic: str):
        """Asks a colleague."""
        return task.answers, (await team.ask("colleague", topic, task.question)).text

    async def team(team, task):
        with pytest.raises(ActionError, match="no tool 'other'"):
            await team.call("other", "x")
        return await team.call("consult", " about ")

    tools, tasks = {"consult": Tool(consult, {})}, [Task("q", "gold")]
    (tree,), _ = roll(chat, team, tasks=tasks, tools=tools, script=lambda p, _: str("aboutq" in p))
    assert tree.episodes[0].result == ((), "True")
