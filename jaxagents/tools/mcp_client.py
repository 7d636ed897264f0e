"""Talks to one MCP server through the official SDK, over stdio or HTTP."""

import asyncio
import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from importlib.util import find_spec
from typing import Any

from jaxagents.types.errors import ActionError, Outage, UserError, unknown

# The SDK gives a server a process group, but ends that only if the server itself lingers. This ends
# it however the server ends, so that none of the server's children is left.
_THEN_END_THE_GROUP = ("-c", '"$@"; kill -s KILL 0', "sh")
_FIELDS = {"command": ("command", "args", "env", "cwd"), "url": ("url", "headers")}


def read_server(server: Any) -> dict[str, Any]:
    """Returns a server as an entry of an `mcpServers` file, from any form that `Team.mcp` takes."""
    if not find_spec("mcp"):
        raise UserError("team.mcp needs the official SDK: pip install '.[mcp]'")
    if hasattr(server, "model_dump"):  # The SDK's own `StdioServerParameters`.
        server = server.model_dump(exclude_defaults=True)
    if isinstance(server, str):
        is_address = server.startswith(("http://", "https://"))
        server = {"url": server} if is_address else shlex.split(server)
    if isinstance(server, Sequence) and server:
        server = {"command": server[0], "args": server[1:]}
    if not (isinstance(server, Mapping) and server.keys() & _FIELDS.keys()):
        raise UserError("An MCP server is a command, an address, or a dict with command or url.")
    server = dict(server)
    if (transport := server.pop("type", "http")) not in ("stdio", "http", "streamable-http"):
        raise unknown("MCP transport", str(transport), ("stdio", "http"))
    fields = _FIELDS["url" if "url" in server else "command"]
    for name in server.keys() - set(fields):
        raise unknown("field of an MCP server", name, fields)
    if "command" in server:
        command, path = str(server["command"]), (server.get("env") or {}).get("PATH")
        program = os.path.join(server.get("cwd") or "", command) if "/" in command else command
        if not shutil.which(program, path=path):
            raise UserError(f"The MCP server's program {command!r} was not found.")
    return server


class McpServer:
    """Holds one connection to a server, which over stdio is a process of its own.

    It is the environment behind `Team.mcp`, and connects at its first call.

    Args:
        server: What `read_server` returned.
        has_sessions: Whether to ask for a session, which the newest protocol does not have.
    """

    def __init__(self, server: Mapping[str, Any], has_sessions: bool) -> None:
        self._server, self._has_sessions = server, has_sessions
        self._connection: asyncio.Task | None = None

    async def list_tools(self) -> list[dict[str, Any]]:
        """Returns each tool's `name`, `description`, `parameters` and `is_read_only`."""
        tools, cursor = [], None
        while True:
            page = await self._request("list_tools", cursor=cursor)
            tools += page.tools
            if not (cursor := page.next_cursor):
                break
        return [
            {
                "name": tool.name,
                "description": tool.description or "",
                "parameters": tool.input_schema,
                "is_read_only": bool(tool.annotations and tool.annotations.read_only_hint),
            }
            for tool in sorted(tools, key=lambda tool: tool.name)
        ]

    async def call(self, name: str, arguments: Mapping[str, Any]) -> str:
        """Returns a tool's result as text. An error that the tool reports is an `ActionError`."""
        result = await self._request("call_tool", name, dict(arguments))
        text = "\n".join(map(_text_of, result.content))
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise ActionError(text)
        return text

    async def close(self) -> None:
        """Ends the connection, and any process that it started."""
        if self._connection:
            self._closing.set()
            await asyncio.wait([self._connection], timeout=None if self._client.done() else 0)
            self._connection.cancel()
            await asyncio.wait([self._connection])

    async def _request(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        from mcp import MCPError
        from mcp_types import CONNECTION_CLOSED

        if self._connection is None:
            self._client = asyncio.get_running_loop().create_future()
            self._closing = asyncio.Event()
            self._connection = asyncio.create_task(self._stay_connected())
        await asyncio.wait([self._client, self._connection], return_when=asyncio.FIRST_COMPLETED)
        if not self._connection.done():
            try:
                return await getattr(self._client.result(), method)(*args, **kwargs)
            except MCPError as error:
                if error.code != CONNECTION_CLOSED and method == "call_tool":
                    raise ActionError(str(error)) from error
        self._closing.set()
        raise Outage(f"The MCP server is gone: {await asyncio.shield(self._connection)}")

    async def _stay_connected(self) -> str:
        """Holds the connection until it is closed or lost, and returns the last sign of trouble.

        The SDK's connections must be opened and closed by one task.
        """
        from mcp import Client

        with tempfile.TemporaryFile("w+", errors="replace") as log:
            cause = "it closed the connection"
            try:
                async with AsyncExitStack() as stack:
                    transport = await self._transport(stack, log)
                    client = Client(transport, mode="legacy" if self._has_sessions else "auto")
                    self._client.set_result(await stack.enter_async_context(client))
                    await self._closing.wait()
            except Exception as error:
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                cause = f"{type(error).__name__}: {error}"
            log.seek(max(log.seek(0, os.SEEK_END) - 300, 0))
            return log.read().strip().rpartition("\n")[2] or cause

    async def _transport(self, stack: AsyncExitStack, log: Any) -> Any:
        import httpx2
        from mcp.client.stdio import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        server = self._server
        if "url" in server:  # `rollout.tool_timeout` is the deadline.
            http = httpx2.AsyncClient(headers=server.get("headers"), timeout=None)
            await stack.enter_async_context(http)
            return streamable_http_client(server["url"], http_client=http)
        words = [*_THEN_END_THE_GROUP, *map(str, (server["command"], *server.get("args", ())))]
        process = StdioServerParameters(
            command="/bin/sh", args=words, env=server.get("env"), cwd=server.get("cwd")
        )
        return stdio_client(process, errlog=log)


def _text_of(block: Any) -> str:
    text = getattr(getattr(block, "resource", block), "text", None)
    return f"[{block.type} left out]" if text is None else text
