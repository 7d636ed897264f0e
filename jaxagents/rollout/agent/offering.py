"""Turns whatever a team passes as `tools` into a `Toolset`."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import lru_cache, partial
from types import MethodType
from typing import Any

from jaxagents.rollout.agent.loop import Agent
from jaxagents.rollout.agent.toolset import AgentTool, Toolset
from jaxagents.rollout.scope import EpisodeState
from jaxagents.rollout.state.environment import Method, Stepper
from jaxagents.rollout.state.missed_state import reachable
from jaxagents.rollout.state.workspace import Workspace
from jaxagents.tools.function_calling import Tool
from jaxagents.types.errors import BadParameter

RunTool = Callable[[Tool, dict[str, Any]], Awaitable[Any]]
"""This runs a typed function with checked arguments, as the episode's `Team` does."""

_SHELL = (
    "Runs a bash command in your working folder, and returns its output. Files last from one "
    "command to the next, but processes, variables and `cd` do not. There is no network."
)


def toolset_of(tools: Any, state: EpisodeState, run_tool: RunTool) -> Toolset:
    """Returns the tools that `Team.agent` was given, each in the one form."""

    def of_function(tool: Tool, run: Callable[[dict], Awaitable], *environments: Any) -> AgentTool:
        async def checked(arguments: dict[str, Any]) -> Any:
            return await run(tool.checked(arguments))

        return AgentTool(tool.name, tool.docstring, tool.schema, checked, environments)

    def converted(item: Any) -> AgentTool:
        if isinstance(item, str):
            item = state.config.tools.get(item) or subagent(Agent(state, item, Toolset()))
        if isinstance(item, AgentTool):
            return item
        if isinstance(item, Workspace):
            parameter = ("command", "The command.")
            return AgentTool.of_text("shell", _SHELL, parameter, item.run, {item.stepper})
        if isinstance(item, Method):
            function = getattr(item.stepper.factory.func, item.name, None)
            if function is None:
                raise BadParameter(
                    "tools", f"has `{item.name}`, which the environment's class lacks"
                )
            return of_function(_method_as_tool(function), lambda kw: item(**kw), item.stepper)
        if not (isinstance(item, Tool) or callable(item)):
            problem = "takes functions, workspaces, MCP tools and roles"
            raise BadParameter("tools", f"{problem}, and not a {type(item).__name__}")
        tool = item if isinstance(item, Tool) else _function_as_tool(item)
        within_reach = reachable({"tool": tool.function}, state).values()
        environments = [value for value in within_reach if isinstance(value, Stepper)]
        if environments and not tool.injected:
            return of_function(tool, partial(through_steps, tool), *environments)
        return of_function(tool, partial(run_tool, tool), *environments)

    async def through_steps(tool: Tool, arguments: dict[str, Any]) -> Any:
        """Runs a function that wraps an environment. Branches are served its steps, and not it."""
        function = tool.function
        if not inspect.iscoroutinefunction(function):
            function = partial(asyncio.to_thread, function)
        return await state.without_deadline(function, **arguments)

    toolset = Toolset(map(converted, _flattened(tools)))
    names = [tool.name for tool in toolset]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise BadParameter("tools", f"has two that are named {repeated[0]}")
    return toolset


def subagent(agent: Agent, description: str = "") -> AgentTool:
    """Returns a tool that hands a task to an agent, and gives back its last reply."""
    description = description or f"Gives a task to a new {agent.role}, and returns its report."
    parameter = ("task", "All that it needs to know, as it sees nothing else.")
    environments = {environment for tool in agent.tools for environment in tool.environments}
    return AgentTool.of_text(agent.role, description, parameter, agent.report, environments)


def _flattened(tools: Any) -> Iterator[Any]:
    if isinstance(tools, Mapping) and all(isinstance(tool, Tool) for tool in tools.values()):
        yield from tools.values()  # This is `team.tools`.
    elif isinstance(tools, list | tuple):
        for item in tools:
            yield from _flattened(item)
    else:
        yield tools


@lru_cache(256)
def _function_as_tool(function: Callable) -> Tool:
    return Tool(function, {})


@lru_cache(256)
def _method_as_tool(function: Callable) -> Tool:
    return Tool(MethodType(function, object()), {})  # Binding it hides `self` from the model.
