"""Gives every kind of tool one form, which a model can be shown and a loop can call."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

from jaxagents.types.errors import ActionError
from jaxagents.types.tree import ToolCall


class AgentTool(dict):
    """An AgentTool is a tool in OpenAI's form, as `team.ask` takes it, which can also be run.

    Attributes:
        name: The name that a model calls it by.
        run: Takes the arguments that a model wrote, as a dict, and returns the result.
        environments: The things with state that it acts on. Calls that share one run in order.
    """

    def __init__(
        self,
        name: str,
        description: str,
        parameters: Mapping[str, Any],
        run: Callable[[dict[str, Any]], Awaitable[Any]],
        environments: Collection[object] = (),
    ) -> None:
        function = {"name": name, "description": description, "parameters": parameters}
        super().__init__(type="function", function=function)
        self.name, self.run, self.environments = name, run, frozenset(environments)

    @classmethod
    def of_text(
        cls,
        name: str,
        description: str,
        parameter: tuple[str, str],
        run: Callable[[str], Awaitable[Any]],
        environments: Collection[object],
    ) -> "AgentTool":
        """Returns a tool that takes one string. `parameter` is its name and its description."""
        key, meaning = parameter
        properties = {key: {"type": "string", "description": meaning}}

        async def checked(arguments: dict[str, Any]) -> Any:
            if arguments.keys() != {key} or not isinstance(arguments[key], str):
                raise ActionError(f"{name} takes one argument, `{key}`, which is a string")
            return await run(arguments[key])

        schema = {"type": "object", "properties": properties, "required": [key]}
        return cls(name, description, schema, checked, environments)


class Toolset(list[AgentTool]):
    """A Toolset is a list of tools, which `team.agent` and `team.ask` take as `tools`.

    Example:
        tools = await team.mcp(["python", "notes_server.py"])
        reply = await team.ask("agent", task.question, tools=tools)
        results = [await tools.call(call) for call in reply.tool_calls]
    """

    def named(self, name: str) -> AgentTool:
        """Returns the tool of this name. An unknown name is the model's mistake."""
        for tool in self:
            if tool.name == name:
                return tool
        raise ActionError(f"there is no tool {name[:40]!r}")

    async def call(self, call: ToolCall | str, /, **arguments: Any) -> Any:
        """Runs a model's tool call, or the tool of a name with these arguments."""
        if isinstance(call, str):
            return await self.named(call).run(arguments)
        return await self.named(call.name).run(call.arguments)
