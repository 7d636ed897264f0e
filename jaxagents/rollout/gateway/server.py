"""The HTTP side. It has its own thread, and so can answer a client that blocks the teams'."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Sequence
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
    """One HTTP request."""

    is_retry: bool = False
    has_left: bool = False
    """Whether it hung up before its answer."""


class Desk(Protocol):
    """What a key opens. These are called on the server's thread."""

    def models(self) -> Sequence[str]: ...

    def answer(self, request: ChatRequest, caller: Caller) -> Coroutine[Any, Any, Answer]: ...


def chat_app(desk_of: Callable[[str], Desk | None]) -> Starlette:
    def desk(request: Request) -> Desk:
        key = request.headers.get("authorization", "").removeprefix("Bearer").strip()
        # A browser sends this header, and any web page can reach a server on loopback.
        if (found := desk_of(key)) is None or "origin" in request.headers:
            raise HTTPException(401, "The API key is wrong, or its episode has ended.")
        return found

    async def models(request: Request) -> Response:
        return json_response(protocol.model_list(desk(request).models()))

    async def complete(request: Request) -> Response:
        own = desk(request)
        try:
            body = json.loads(await limited_body(request, MAX_BODY_BYTES))
        except (ValueError, RecursionError, ClientDisconnect) as error:
            raise BadParameter("body", "is not JSON") from error
        asked = protocol.read_request(body)
        caller = Caller(request.headers.get("x-stainless-retry-count", "0") != "0")
        answer = asyncio.ensure_future(own.answer(asked, caller))
        hang_up = asyncio.ensure_future(request.receive())
        await asyncio.wait([answer, hang_up], return_when=asyncio.FIRST_COMPLETED)
        hang_up.cancel()
        if not answer.done():
            caller.has_left = True
            answer.cancel()
            return Response(status_code=499)
        whole = protocol.completion(asked, answer.result())
        if asked.stream:
            return Response("".join(protocol.events(asked, whole)), media_type="text/event-stream")
        return json_response(whole)

    routes = [
        Route("/v1/chat/completions", complete, methods=["POST"]),
        Route("/v1/models", models),
    ]
    kinds: Any = (HTTPException, UserError, ActionError, Outage)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(kinds, _refusal))


async def _refusal(request: Request, error: Any) -> Response:
    status, message = 503 if isinstance(error, Outage) else 400, str(error)
    code = None
    if isinstance(error, PromptOverflow):
        # Clients such as litellm know a full context by these words, and not by its code.
        message = f"This model's maximum context length is {error.limit} tokens. {message}"
        code = "context_length_exceeded"
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
        code = {401: "invalid_api_key"}.get(status)
        if message in ("Not Found", "Method Not Allowed"):
            message = "This server has POST /v1/chat/completions and GET /v1/models."
    body = protocol.error_body(status, message, getattr(error, "name", None), code)
    response = json_response(body, status)
    response.headers["x-should-retry"] = "false"
    return response
