"""Searches Wikipedia and the web. Nothing is sent unless a config names these tools."""

import html
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxagents.support.web import Service
from jaxagents.tools.function_calling import checked_by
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
        gsrsearch=query[:300],  # MediaWiki takes no longer query.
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
    """Describes one search API: how to ask it, and where its reply holds the results."""

    request: Callable[[Service, str, int], Any]
    results: Callable[[Any], list[dict]]
    link_key: str
    text_key: str
    url: str = ""
    key_header: str = ""
    key_variable: str = ""
    """The environment variable that holds the API key, if the service needs one."""


_PROVIDERS = {
    "brave": _Provider(
        request=lambda service, query, hits: service.get(q=query, count=min(hits, 20)),
        # A reply with no results has no `web`, but every reply has a `type`.
        results=lambda body: (body.get("web") or {}).get("results", []) if body["type"] else [],
        link_key="url",
        text_key="description",
        url="https://api.search.brave.com/res/v1/web/search",
        key_header="X-Subscription-Token",
        key_variable="BRAVE_API_KEY",
    ),
    "serper": _Provider(
        request=lambda service, query, hits: service.post({"q": query, "num": hits}),
        results=lambda body: body["organic"],
        link_key="link",
        text_key="snippet",
        url="https://google.serper.dev/search",
        key_header="X-API-KEY",
        key_variable="SERPER_API_KEY",
    ),
    "searxng": _Provider(
        request=lambda service, query, hits: service.get(q=query, format="json"),
        results=lambda body: body["results"],
        link_key="url",
        text_key="content",
    ),
}


def _service(provider: str, url: str = "", **unused: Any) -> Service:
    """Returns a provider's service. It refuses an unknown one, or one that lacks its URL or key."""
    if provider not in _PROVIDERS:
        raise unknown("search provider", provider, _PROVIDERS)
    api = _PROVIDERS[provider]
    if not (url or api.url):
        setting = "tool_options.web_search.url"
        raise UserError(f"{provider} needs {setting}, such as http://HOST/search.")
    key = os.environ.get(api.key_variable, "").strip()
    if api.key_variable and not key:
        raise UserError(f"Web search with {provider} needs a key in {api.key_variable}.")
    headers = {api.key_header: key} if key else {}
    return Service("Web search", url or api.url, deadline=40, timeout=15, headers=headers)


@checked_by(_service)
def web_search(query: str, *, provider: str, url: str = "", hits: int = 5) -> list[Passage]:
    """Searches the web, and returns the title, address and an excerpt of each page found."""
    service = _service(provider, url)
    api = _PROVIDERS[provider]
    # The query is cut to Brave's limits, which are the tightest.
    body = api.request(service, " ".join(query.split()[:50])[:400], hits)
    try:
        return [
            Passage(_plain(hit["title"]), f"{hit[api.link_key]} {_plain(hit.get(api.text_key))}")
            for hit in api.results(body)[:hits]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise service.other_shape(error, body) from error


def _plain(text: str | None) -> str:
    return html.unescape(re.sub("</?(strong|b|em)>", "", text or ""))
