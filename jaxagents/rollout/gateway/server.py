"""Routes the HTTP requests of every dialect to whatever their API key opens.

The server runs in another thread than the teams do, so it can answer a client that blocks theirs.
"""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Protocol
from weakref import WeakKeyDictionary

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from jaxagents.rollout.gateway.dialects import chat, messages, responses
from jaxagents.rollout.gateway.request import Answer, ChatRequest
from jaxagents.support.serving import json_response, limited_body
from jaxagents.types.errors import ActionError, BadParameter, Outage, UserError

MAX_BODY_BYTES = 8 << 20
_DIALECTS: dict[str, ModuleType] = {
    "chat/completions": chat,
    "responses": responses,
    "responses/input_tokens": responses,
    "messages": messages,
    "messages/count_tokens": messages,
}
# Anthropic's client adds `/v1` to an address, and OpenAI's does not. Either may be given either.
_PATH = re.compile(r"(?:/roles/(?P<role>.+?))?(?:/v1){0,2}/(?P<route>[a-z_/]+?)/?")


@dataclass(eq=False)
class Caller:
    """Holds what is known of the client behind one HTTP request.

    Attributes:
        is_retry: Whether the client marked the request as a second try of an earlier one.
        has_left: Whether it hung up before its answer.
        role: The role in its address, if it used a role's own.
    """

    is_retry: bool = False
    has_left: bool = False
    role: str = ""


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
    stores: WeakKeyDictionary[Desk, responses.Store] = WeakKeyDictionary()

    async def handle(request: Request) -> Response:
        path = _PATH.fullmatch(request.scope["path"])
        role, route = (path["role"] or "", path["route"]) if path else ("", "")
        dialect = _DIALECTS.get(route, messages if "anthropic-version" in request.headers else chat)
        try:
            if (request.method, route) == ("GET", "models"):
                return json_response(dialect.model_list(authorise(request).models()))
            if request.method != "POST" or route not in _DIALECTS:
                routes = ", ".join(f"/v1/{name}" for name in _DIALECTS)
                raise HTTPException(404, f"This server has GET /v1/models, and POST {routes}.")
            return await complete(request, authorise(request), role, route)
        except (HTTPException, UserError, ActionError, Outage) as error:
            return _refusal(dialect, error)

    def authorise(request: Request) -> Desk:
        bearer = request.headers.get("authorization", "").removeprefix("Bearer").strip()
        desk = desk_of(request.headers.get("x-api-key", bearer)) or desk_of(bearer)
        # Any web page can reach a server on loopback, and a browser then sends `origin`.
        if desk is None or "origin" in request.headers:
            raise HTTPException(401, "The API key is wrong, or its episode has ended.")
        return desk

    async def complete(request: Request, desk: Desk, role: str, route: str) -> Response:
        dialect, store = _DIALECTS[route], stores.setdefault(desk, responses.Store())
        try:
            body = json.loads(await limited_body(request, MAX_BODY_BYTES))
        except (ValueError, RecursionError, ClientDisconnect) as error:
            raise BadParameter("body", "is not JSON") from error
        asked = dialect.read_request(body, *([store] if dialect is responses else []))
        counts_only = route.endswith("_tokens")
        sent = asked._replace(model=role or asked.model, n=0 if counts_only else asked.n)
        caller = Caller(request.headers.get("x-stainless-retry-count", "0") != "0", role=role)
        if (answer := await _unless_it_hangs_up(request, desk.answer(sent, caller))) is None:
            caller.has_left = True
            return Response(status_code=499)
        if counts_only:
            kind = {"object": "response.input_tokens"} if dialect is responses else {}
            return json_response({"input_tokens": answer.prompt_tokens, **kind})
        finished = dialect.response(asked, answer)
        if dialect is responses:
            store.add(body, finished)
        if asked.stream:
            events = "".join(dialect.events(asked, finished))
            return Response(events, media_type="text/event-stream")
        return json_response(finished)

    return Starlette(routes=[Route("/{path:path}", handle, methods=["GET", "POST", "DELETE"])])


async def _unless_it_hangs_up(request: Request, work: Awaitable[Answer]) -> Answer | None:
    """Returns the answer, or cancels it and returns None if the caller hangs up first."""
    answer, hang_up = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    await asyncio.wait([answer, hang_up], return_when=asyncio.FIRST_COMPLETED)
    hang_up.cancel()
    if answer.done():
        return answer.result()
    answer.cancel()
    return None


def _refusal(dialect: ModuleType, error: Exception) -> Response:
    """Returns the response for an error. It tells the official clients not to try again."""
    status, message = 503 if isinstance(error, Outage) else 400, str(error)
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    response = json_response(dialect.error_body(status, message, error), status)
    response.headers["x-should-retry"] = "false"
    return response
