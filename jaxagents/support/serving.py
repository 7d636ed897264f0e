"""Holds what the library's HTTP servers have in common."""

import json
import socket
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from jaxagents.types.errors import UserError


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """Returns a listening socket for a server's `run`, and its URL. Clients may connect at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}") from error
    # Headers and body are sent apart, and Nagle's algorithm would hold the body for 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    host, port = listener.getsockname()[:2]
    return listener, f"http://{f'[{host}]' if ':' in host else host}:{port}"


def http_server(app: Starlette) -> uvicorn.Server:
    """Returns a server for `app` that logs no requests, as a training run sends millions."""
    config = uvicorn.Config(
        app, log_config=None, access_log=False, timeout_keep_alive=120, timeout_graceful_shutdown=1
    )
    return uvicorn.Server(config)


async def limited_body(request: Request, limit: int) -> bytes:
    """Returns a request's body, or answers HTTP 413 as soon as it exceeds `limit` bytes."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise HTTPException(413, f"A request may have {limit >> 20} MB at most.")
    return bytes(body)


def json_response(value: Any, status: int = 200) -> Response:
    """Returns a JSON response. Starlette's own cannot encode scraped text's lone surrogates."""
    return Response(json.dumps(value), status, media_type="application/json")
