"""Serves a retriever with Search-R1's protocol, so that many hosts can share one index."""

import json
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from jaxagents.retrieval.base import Retriever
from jaxagents.support.progress import say
from jaxagents.support.serving import http_server, json_response, limited_body
from jaxagents.support.threads import in_thread
from jaxagents.types.tree import Passage

MAX_REQUEST_BYTES = 16 << 20
MAX_HITS = 100_000


def index_server(retriever: Retriever, default_k: int = 3) -> uvicorn.Server:
    """Returns an unstarted server for `POST /retrieve`. `default_k` is for lack of a `topk`."""

    async def retrieve(request: Request) -> Response:
        try:
            body = await limited_body(request, MAX_REQUEST_BYTES)
            queries, k, with_scores = _read_request(body, default_k)
        except (ValueError, RecursionError, ClientDisconnect) as error:
            raise HTTPException(400, f"Bad request: {error}") from error
        try:
            # Starlette's own pool has 40 threads, which searches that hang would use up.
            hits_by_query = await in_thread(retriever.search, queries, k)
        except Exception as error:
            say(f"A search failed: {error!r}")
            raise HTTPException(500, f"The search failed: {error}") from error
        result = [[_hit(passage, with_scores) for passage in hits] for hits in hits_by_query]
        return json_response({"result": result, "concurrent": True})  # Else our client takes turns.

    routes = [Route(path, retrieve, methods=["POST"]) for path in ("/retrieve", "/retrieve/")]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})
    return http_server(app)


def _read_request(body: bytes, default_k: int) -> tuple[list[str], int, bool]:
    """Returns a request's queries, its k and whether it wants scores, or raises ValueError."""
    request = json.loads(body)
    queries = request.get("queries") if isinstance(request, dict) else None
    if not isinstance(queries, list) or not all(isinstance(query, str) for query in queries):
        raise ValueError("'queries' must be a list of strings.")
    k = request.get("topk") or default_k
    if type(k) is not int or k < 1:
        raise ValueError("'topk' must be a positive whole number.")
    if k * len(queries) > MAX_HITS:
        raise ValueError(f"queries times 'topk' may be {MAX_HITS:,} at most.")
    return queries, k, bool(request.get("return_scores"))


async def _refusal(request: Request, error: Any) -> Response:
    is_misdirected = error.status_code in (404, 405)
    cause = "Send searches by POST to /retrieve." if is_misdirected else error.detail
    return json_response({"error": cause}, error.status_code)


def _hit(passage: Passage, with_score: bool) -> dict[str, Any]:
    document = {
        "id": passage.id,
        "contents": f'"{passage.title}"\n{passage.text}',
        "title": passage.title,
        "text": passage.text,
    }
    return {"document": document, "score": passage.score} if with_score else document
