"""An MCP server from the official SDK, which holds a list of notes.

With a port it listens on loopback, and keeps a list for each session.
"""

import os
import subprocess
import sys
import time
from collections import defaultdict

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server, notes = MCPServer("notes"), defaultdict(list)


def of_session(context):
    request = context.request_context.request
    return notes[request and request.headers.get("mcp-session-id")]


@server.tool()
def add(note: str, context: Context) -> str:
    """Keeps a note, and returns all of them."""
    if not note:
        raise ToolError("a note cannot be empty")
    of_session(context).append(note)
    return " ".join(of_session(context))


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def clock() -> str:
    """Tells the time."""
    return str(time.time_ns())


@server.tool()
def die() -> str:
    """Starts a child process, and crashes."""
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)", sys.argv[-1]])
    print("out of luck", file=sys.stderr, flush=True)
    os._exit(1)


if sys.argv[-1].isdecimal():
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[-1]))
else:
    server.run()
