"""Searches through a server that speaks Search-R1's retrieval protocol."""

import threading
from collections.abc import Sequence
from typing import Any

from jaxagents.retrieval.base import search_distinct
from jaxagents.support.web import ServerUnreachable, Service
from jaxagents.types.tree import Passage


class RemoteRetriever:
    """Sends searches to a retrieval server.

    It tries to reach the server for `deadline` seconds, and waits `timeout` for its answer.
    Search-R1's server shares one GPU index between its threads with no lock. So requests take
    turns unless the server has said that they need not, and a slow one is never sent again.
    """

    def __init__(self, url: str, *, deadline: float = 50.0, timeout: float = 300.0) -> None:
        self._server = Service(
            "The retrieval server",
            url,
            deadline=deadline,
            timeout=timeout,
            max_megabytes=256,
            waits_out=True,
        )
        if self._server.url.path == "/":
            self._server.url = self._server.url.copy_with(path="/retrieve")
        self.one_at_a_time = True
        self._turn = threading.Lock()
        self._last_outage: ServerUnreachable | None = None

    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        """Returns up to `k` hits for each query, and none for a blank one."""
        return search_distinct(self._search, queries, k)

    def _search(self, queries: list[str], k: int) -> list[list[Passage]]:
        body = self._post({"queries": queries, "topk": k, "return_scores": True})
        try:
            result = body["result"]
            if len(result) != len(queries) or not all(isinstance(hits, list) for hits in result):
                raise ValueError(f"{len(queries)} queries need {len(queries)} lists of hits")
            return [[_passage(hit) for hit in hits] for hits in result]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise self._server.other_shape(error, body) from error

    def _post(self, request: dict[str, Any]) -> Any:
        """Returns the server's JSON, after waiting for this request's turn if turns are needed."""
        outage_before = self._last_outage
        with self._turn:
            if self._last_outage is not outage_before:  # Those that waited for it give up too.
                raise ServerUnreachable(str(self._last_outage))
            if self.one_at_a_time:
                try:
                    body = self._server.post(request)
                except ServerUnreachable as error:
                    self._last_outage = error
                    raise
                self.one_at_a_time = not (isinstance(body, dict) and body.get("concurrent") is True)
                return body
        return self._server.post(request)


def _passage(hit: dict[str, Any]) -> Passage:
    """Reads one hit, whose document has a `title` and a `text`, or both in `contents`."""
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
