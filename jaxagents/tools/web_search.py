"""Wikipedia and web search. Nothing is sent unless a config names these tools."""

import html
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxagents.rollout.tools import checked_by
from jaxagents.support.web import Service
from jaxagents.types.errors import UserError, unknown
from jaxagents.types.tree import Passage

_WIKIPEDIA = "https://en.wikipedia.org/w/api.php"


def wikipedia(query: str, *, hits: int = 3, url: str = _WIKIPEDIA) -> list[Passage]:
    """Searches Wikipedia, and returns the opening of each article found."""
    service = Service("Wikipedia", url, deadline=40, timeout=15)
    body = service.get(
        action="query",
        format="json",
        formatversion=2,
        generator="search",
        gsrsearch=query[:300],  # Its limit.
        gsrlimit=hits,
        prop="extracts",
        exintro=1,
        explaintext=1,
        exlimit="max",
    )
    try:
        if "error" in body:  # It reports errors with status 200.
            raise ValueError(body["error"]["code"])
        pages = sorted(body.get("query", {}).get("pages", []), key=lambda page: page["index"])
        return [Passage(page["title"], page.get("extract", "")) for page in pages]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise service.other_shape(error, body) from error


class _Provider(NamedTuple):
    url: str
    key_header: str
    key_variable: str
    request: Callable[[Service, str, int], Any]
    results: Callable[[Any], list[dict]]
    link: str
    text: str


_PROVIDERS = {
    "brave": _Provider(
        "https://api.search.brave.com/res/v1/web/search",
        "X-Subscription-Token",
        "BRAVE_API_KEY",
        lambda service, query, hits: service.get(q=query, count=min(hits, 20)),
        lambda body: (body.get("web") or {}).get("results", []) if body["type"] else [],
        "url",
        "description",
    ),
    "serper": _Provider(
        "https://google.serper.dev/search",
        "X-API-KEY",
        "SERPER_API_KEY",
        lambda service, query, hits: service.post({"q": query, "num": hits}),
        lambda body: body["organic"],
        "link",
        "snippet",
    ),
    "searxng": _Provider(
        "",
        "",
        "",
        lambda service, query, hits: service.get(q=query, format="json"),
        lambda body: body["results"],
        "url",
        "content",
    ),
}


def _service(provider: str, url: str = "", **unused: Any) -> Service:
    if provider not in _PROVIDERS:
        raise unknown("search provider", provider, _PROVIDERS)
    own, headers = _PROVIDERS[provider], {}
    if not (url or own.url):
        raise UserError(
            f"{provider} needs tool_options.web_search.url, such as http://HOST/search."
        )
    if own.key_variable:
        headers[own.key_header] = os.environ.get(own.key_variable, "").strip()
        if not headers[own.key_header]:
            raise UserError(f"Web search with {provider} needs a key in {own.key_variable}.")
    return Service("Web search", url or own.url, deadline=40, timeout=15, headers=headers)


@checked_by(_service)
def web_search(query: str, *, provider: str, url: str = "", hits: int = 5) -> list[Passage]:
    """Searches the web, and returns the title, address and an excerpt of each page found."""
    service, own = _service(provider, url), _PROVIDERS[provider]
    # Brave's limits, which are the tightest.
    body = own.request(service, " ".join(query.split()[:50])[:400], hits)
    try:
        return [
            Passage(_plain(found["title"]), f"{found[own.link]} {_plain(found.get(own.text))}")
            for found in own.results(body)[:hits]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise service.other_shape(error, body) from error


def _plain(text: str | None) -> str:
    return html.unescape(re.sub("</?(strong|b|em)>", "", text or ""))
