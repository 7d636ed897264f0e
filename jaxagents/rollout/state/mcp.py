"""Opens an MCP server as an environment, and offers its tools."""

from functools import partial
from typing import Any

from jaxagents.rollout.agent.toolset import AgentTool, Toolset
from jaxagents.rollout.scope import EpisodeState
from jaxagents.rollout.state.environment import Stepper
from jaxagents.rollout.state.versions import Repeat, Step
from jaxagents.tools.mcp_client import McpServer, read_server
from jaxagents.types.errors import unknown
from jaxagents.types.tree import Task

_REPEATS = {"session": Repeat.AGAIN, "none": Repeat.SKIP, "shared": Repeat.NEVER}
"""Maps where a server keeps its state to how a branch catches up with a call that may change it."""


async def open_mcp(state: EpisodeState, task: Task, server: Any, kept: str | None) -> Toolset:
    """Returns a server's tools. `kept` is the `state` that `Team.mcp` explains."""
    server = read_server(server)
    kept = kept or ("shared" if "url" in server else "session")
    if kept not in _REPEATS:
        raise unknown("state of an MCP server", kept, _REPEATS)
    has_sessions = "url" in server and kept == "session"
    stepper = Stepper(state, partial(McpServer, server, has_sessions), task)
    state.closers.append(stepper.leave)

    def tool_of(name: str, description: str, parameters: dict, is_read_only: bool) -> AgentTool:
        repeat = Repeat.SKIP if is_read_only else _REPEATS[kept]

        async def run(arguments: dict[str, Any]) -> Any:
            return await stepper.step(Step("call", (name, arguments), repeat=repeat))

        return AgentTool(name, description, parameters, run, {stepper})

    listed = await stepper.step(Step("list_tools", repeat=Repeat.SKIP))
    return Toolset(tool_of(**tool) for tool in listed)
