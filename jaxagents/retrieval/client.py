"""A client for Search-R1's retrieval server."""

import json
import time
from collections.abc import Sequence
from typing import Any

import httpx

from jaxagents.errors import UserError
from jaxagents.retrieval.base import check_request
from jaxagents.tree import Passage

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_CONNECT_SECONDS = 5.0
_BUSY = {408, 429, 502, 503, 504}
# A 500 is as likely the query's doing as the server's, and then waiting does not help.
_TRIES_AFTER_500 = 3
_MAX_REPLY_BYTES = 256 << 20


class ServerUnreachable(ConnectionError):
    """No answer came before the deadline."""


class ServerFailed(OSError):
    """The server answered with an error status."""


class BadReply(OSError):
    """The server answered with something other than the protocol's JSON."""


class RemoteRetriever:
    """Tries for `deadline` seconds in all, waiting up to `timeout` for each try's answer."""

    def __init__(self, url: str, *, deadline: float = 50.0, timeout: float = 30.0) -> None:
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise UserError(f"The retrieval server's URL is not valid: {error}") from error
        if not parsed.host:
            raise UserError("The retrieval server's URL names no host.")
        self._url = parsed.copy_with(path="/retrieve") if parsed.path == "/" else parsed
        # Errors end up in logs, which should not hold a password or a key.
        self._label = f"The retrieval server at {self._url.copy_with(userinfo=b'', query=None)}"
        self._deadline, self._timeout = deadline, timeout
        self._http = httpx.Client(
            # With a limit, hung requests would leave no connection for the others.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=16),
            # A cluster's proxy would look for a loopback address on its own machine.
            trust_env=parsed.host not in ("localhost", "127.0.0.1", "::1"),
        )

    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        check_request(queries, k)
        asked = [query for query in dict.fromkeys(queries) if query.strip()]
        hits = {}
        if asked:
            request = {"queries": asked, "topk": k, "return_scores": True}
            reply = self._post_with_retries(json.dumps(request).encode())
            hits = dict(zip(asked, self._parse(reply, len(asked)), strict=True))
        return [hits.get(query, [])[:k] for query in queries]

    def _post_with_retries(self, request: bytes) -> bytes:
        end, pause, failures = time.monotonic() + self._deadline, _FIRST_PAUSE, 0
        while True:
            error: OSError
            try:
                status, reply = self._post(request, min(self._timeout, end - time.monotonic()))
            except httpx.TransportError as cause:
                error = ServerUnreachable(
                    f"{self._label} gave no answer in {self._deadline:g} s: {cause!r}"
                )
            except httpx.DecodingError as cause:
                raise BadReply(f"{self._label} sent a reply that is damaged: {cause}") from cause
            else:
                if status == 200:
                    return reply
                error = ServerFailed(f"{self._label} answered HTTP {status}: {_excerpt(reply)}")
                failures += status == 500
                if status not in _BUSY and (status != 500 or failures >= _TRIES_AFTER_500):
                    raise error
            if time.monotonic() + pause + _FIRST_PAUSE >= end:
                raise error
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _post(self, request: bytes, seconds: float) -> tuple[int, bytes]:
        seconds = max(seconds, _FIRST_PAUSE)
        end, reply = time.monotonic() + seconds, bytearray()
        with self._http.stream(
            "POST",
            self._url,
            content=request,
            headers={"Content-Type": "application/json"},
            timeout=httpx.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS)),
        ) as response:
            for piece in response.iter_bytes():
                reply += piece
                # httpx times each read alone, so a trickle would go on for ever.
                if time.monotonic() > end:
                    raise httpx.ReadTimeout("the reply came too slowly")
                if len(reply) > _MAX_REPLY_BYTES:
                    raise BadReply(f"{self._label} sent over {_MAX_REPLY_BYTES >> 20} MB.")
        return response.status_code, bytes(reply)

    def _parse(self, reply: bytes, count: int) -> list[list[Passage]]:
        try:
            body = json.loads(reply)
        except (ValueError, RecursionError) as error:
            raise BadReply(f"{self._label} did not send JSON: {_excerpt(reply)}") from error
        try:
            result = body["result"]
            if len(result) != count or not all(isinstance(hits, list) for hits in result):
                raise ValueError(f"{count} queries need {count} lists of hits")
            return [[_passage(hit) for hit in hits] for hits in result]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise BadReply(
                f"{self._label} sent JSON of another shape ({error!r}): {_excerpt(reply)}"
            ) from error


def _passage(hit: dict[str, Any]) -> Passage:
    document = hit["document"]
    if "text" in document and ("title" in document or "contents" not in document):
        title, text = document.get("title") or "", document["text"]
    else:
        # The first line is the title, which the Wikipedia corpus puts in quotes.
        title, newline, text = document["contents"].partition("\n")
        if not newline:
            title, text = "", title
        elif len(title) > 1 and title[0] == title[-1] == '"':
            title = title[1:-1]
    if not isinstance(title, str) or not isinstance(text, str):
        raise TypeError("a title or text is not a string")
    return Passage(title, text, str(document.get("id", "")), float(hit["score"]))


def _excerpt(reply: bytes) -> str:
    return repr(reply[:200].decode(errors="replace"))
