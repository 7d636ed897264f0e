"""Serves a retriever with Search-R1's protocol, so that many hosts can share one index."""

import json
import socket
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from jaxagents.errors import UserError
from jaxagents.retrieval.base import Retriever
from jaxagents.tree import Passage

MAX_REQUEST_BYTES = 16 << 20
MAX_HITS = 100_000


class IndexServer(ThreadingHTTPServer):
    # The default of 5 drops connections when a job's hosts all search at once.
    request_queue_size = 1024

    def __init__(
        self, retriever: Retriever, host: str = "127.0.0.1", port: int = 0, default_k: int = 3
    ) -> None:
        self.retriever, self.default_k = retriever, default_k
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except (OSError, OverflowError) as error:
            raise UserError(f"Cannot listen on {host}, port {port}: {error}") from error

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}/retrieve"

    def handle_error(self, request: Any, client_address: Any) -> None:
        # A client that gave up is no fault of the server's.
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: IndexServer
    protocol_version = "HTTP/1.1"
    # Headers and body are sent apart, and Nagle's algorithm would hold the body for 40 ms.
    disable_nagle_algorithm = True
    timeout = 120  # Frees the thread of a client that has gone silent.

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal():
            return self._refuse(411, "The request needs a Content-Length.")
        if int(length) > MAX_REQUEST_BYTES:
            return self._refuse(413, f"A request may have {MAX_REQUEST_BYTES >> 20} MB at most.")
        body = self.rfile.read(int(length))
        if self.path.partition("?")[0].rstrip("/") != "/retrieve":
            return self._refuse(404, "Send searches to /retrieve.")
        try:
            queries, k, with_scores = _read_request(body, self.server.default_k)
        except (ValueError, RecursionError) as error:
            return self._refuse(400, f"Bad request: {error}")
        try:
            found = self.server.retriever.search(queries, k)
        except Exception as error:
            print(f"A search failed: {error!r}", file=sys.stderr)
            return self._refuse(500, f"The search failed: {error}")
        result = [[_hit(passage, with_scores) for passage in hits] for hits in found]
        return self._send(200, {"result": result})

    def do_GET(self) -> None:
        self._refuse(405, "Send searches by POST to /retrieve.")

    def _refuse(self, status: int, cause: str) -> None:
        self.close_connection = True  # The body may be unread.
        self._send(status, {"error": cause})

    def _send(self, status: int, value: Any) -> None:
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Silent: a training run sends millions of requests."""


def _read_request(body: bytes, default_k: int) -> tuple[list[str], int, bool]:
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


def _hit(passage: Passage, with_score: bool) -> dict[str, Any]:
    document = {
        "id": passage.id,
        "contents": f'"{passage.title}"\n{passage.text}',
        "title": passage.title,
        "text": passage.text,
    }
    return {"document": document, "score": passage.score} if with_score else document
