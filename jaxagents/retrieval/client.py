"""A client for Search-R1's retrieval server."""

import threading
from collections.abc import Sequence
from typing import Any

from jaxagents.retrieval.base import check_request
from jaxagents.support.web import ServerUnreachable, Service
from jaxagents.types.tree import Passage


class RemoteRetriever:
    """Tries to reach the server for `deadline` seconds, and waits `timeout` for its answer.

    Search-R1's server shares one GPU index between its threads with no lock. So requests take
    turns unless the server has said that they need not, and a slow one is never sent again.
    """

    def __init__(self, url: str, *, deadline: float = 50.0, timeout: float = 300.0) -> None:
        self._server = server = Service(
            "The retrieval server",
            url,
            deadline=deadline,
            timeout=timeout,
            max_megabytes=256,
            waits_out=True,
        )
        if server.url.path == "/":
            server.url = server.url.copy_with(path="/retrieve")
        self.one_at_a_time = True
        self._turn = threading.Lock()
        self._gone: ServerUnreachable | None = None

    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        check_request(queries, k)
        asked = [query for query in dict.fromkeys(queries) if query.strip()]
        hits = {}
        if asked:
            body = self._post({"queries": asked, "topk": k, "return_scores": True})
            hits = dict(zip(asked, self._parse(body, len(asked)), strict=True))
        return [hits.get(query, [])[:k] for query in queries]

    def _post(self, request: dict[str, Any]) -> Any:
        gone = self._gone
        with self._turn:
            if self._gone is not gone:  # Those that waited for the same server give up too.
                raise ServerUnreachable(str(self._gone))
            if self.one_at_a_time:
                try:
                    body = self._server.post(request)
                except ServerUnreachable as error:
                    self._gone = error
                    raise
                self.one_at_a_time = not (isinstance(body, dict) and body.get("concurrent") is True)
                return body
        return self._server.post(request)

    def _parse(self, body: Any, count: int) -> list[list[Passage]]:
        try:
            result = body["result"]
            if len(result) != count or not all(isinstance(hits, list) for hits in result):
                raise ValueError(f"{count} queries need {count} lists of hits")
            return [[_passage(hit) for hit in hits] for hits in result]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise self._server.other_shape(error, body) from error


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
