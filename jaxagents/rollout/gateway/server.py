"""Routes the HTTP requests of chat completions to whatever their API key opens.

The server runs in another thread than the teams do, so it can answer a client that blocks theirs.
"""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from jaxagents.rollout.gateway import protocol
from jaxagents.rollout.gateway.protocol import Answer, ChatRequest
from jaxagents.support.serving import json_response, limited_body
from jaxagents.text.chat import PromptOverflow
from jaxagents.types.errors import ActionError, BadParameter, Outage, UserError

MAX_BODY_BYTES = 8 << 20


@dataclass(eq=False)
class Caller:
    """Holds what is known of the client behind one HTTP request.

    Attributes:
        is_retry: Whether the client marked the request as a second try of an earlier one.
        has_left: Whether it hung up before its answer.
    """

    is_retry: bool = False
    has_left: bool = False


class Desk(Protocol):
    """A Desk answers the requests that come with one API key: an episode's, or that of `serve`.

    Its methods are called on the server's thread.
    """

    def models(self) -> Sequence[str]:
        """Returns the names that `GET /v1/models` lists."""

    async def answer(self, request: ChatRequest, caller: Caller) -> Answer:
        """Returns the replies to a request. It is cancelled if the caller hangs up."""


def chat_app(desk_of: Callable[[str], Desk | None]) -> Starlette:
    """Returns the web app. `desk_of` returns the desk of an API key, or None for a wrong key."""

    def authorise(request: Request) -> Desk:
        key = request.headers.get("authorization", "").removeprefix("Bearer").strip()
        # Any web page can reach a server on loopback, and a browser then sends `origin`.
        if (desk := desk_of(key)) is None or "origin" in request.headers:
            raise HTTPException(401, "The API key is wrong, or its episode has ended.")
        return desk

    async def models(request: Request) -> Response:
        return json_response(protocol.model_list(authorise(request).models()))

    async def complete(request: Request) -> Response:
        desk = authorise(request)
        try:
            body = json.loads(await limited_body(request, MAX_BODY_BYTES))
        except (ValueError, RecursionError, ClientDisconnect) as error:
            raise BadParameter("body", "is not JSON") from error
        chat_request = protocol.read_request(body)
        caller = Caller(request.headers.get("x-stainless-retry-count", "0") != "0")
        answer = asyncio.ensure_future(desk.answer(chat_request, caller))
        hang_up = asyncio.ensure_future(request.receive())
        await asyncio.wait([answer, hang_up], return_when=asyncio.FIRST_COMPLETED)
        hang_up.cancel()
        if not answer.done():
            caller.has_left = True
            answer.cancel()
            return Response(status_code=499)
        completion = protocol.completion(chat_request, answer.result())
        if chat_request.stream:
            events = "".join(protocol.events(chat_request, completion))
            return Response(events, media_type="text/event-stream")
        return json_response(completion)

    routes = [
        Route("/v1/chat/completions", complete, methods=["POST"]),
        Route("/v1/models", models),
    ]
    kinds: Any = (HTTPException, UserError, ActionError, Outage)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(kinds, _refusal))


async def _refusal(request: Request, error: Any) -> Response:
    """Returns the response for an error. It tells OpenAI's client not to try again."""
    status = 503 if isinstance(error, Outage) else 400
    message = str(error)
    code = None
    if isinstance(error, PromptOverflow):
        # Clients such as litellm know a full context by these words, and not by its code.
        message = f"This model's maximum context length is {error.limit} tokens. {message}"
        code = "context_length_exceeded"
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
        code = "invalid_api_key" if status == 401 else None
        if message in ("Not Found", "Method Not Allowed"):
            message = "This server has POST /v1/chat/completions and GET /v1/models."
    body = protocol.error_body(status, message, getattr(error, "name", None), code)
    response = json_response(body, status)
    response.headers["x-should-retry"] = "false"
    return response
