"""Reads a web page as text. A model chooses the address, so by default it must be a public one."""

import ipaddress
import re
import socket
import time
from html.parser import HTMLParser

import httpx
from w3lib.encoding import html_to_unicode

from jaxagents.support.web import HEADERS, Answer, fetch
from jaxagents.types.errors import ActionError

_SECONDS = 20.0
_MAX_BYTES = 2 << 20
_MAX_REDIRECTS = 5
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def read_page(url: str, *, max_characters: int = 8000, allow_private: bool = False) -> str:
    """Returns the text of the web page at an http or https address."""
    end = time.monotonic() + _SECONDS
    try:
        target = httpx.URL(url)
        for _ in range(_MAX_REDIRECTS + 1):
            answer = _get(target, end - time.monotonic(), allow_private)
            if answer.status not in (301, 302, 303, 307, 308):
                return _text_of(answer)[:max_characters]
            target = target.join(answer.headers.get("Location", ""))
    except (httpx.InvalidURL, httpx.HTTPError, UnicodeError, OverflowError) as error:
        raise ActionError(f"the page cannot be read: {type(error).__name__}") from error
    raise ActionError("the page redirects too often")


def _get(url: httpx.URL, seconds: float, allow_private: bool) -> Answer:
    """Fetches one address, after checking where its host leads. It follows no redirect."""
    if url.scheme not in ("http", "https") or not url.host:
        raise ActionError("the address must start with http:// or https://")
    if seconds <= 0:
        raise ActionError("the page came too slowly")
    host = url.raw_host.decode()
    addresses = _addresses(host)
    if not allow_private and not all(map(_is_public, addresses)):
        raise ActionError("the address is private or local")
    # The request goes to the address that was checked. A second look-up, or a proxy's, could
    # give another one.
    pinned = url.copy_with(host=addresses[0], userinfo=b"")
    real_host = {"headers": {"Host": url.netloc.decode()}, "extensions": {"sni_hostname": host}}
    with httpx.Client(trust_env=False, headers=HEADERS) as http:
        return fetch(http, "GET", pinned, seconds, _MAX_BYTES, **real_host)


def _addresses(host: str) -> list[str]:
    try:
        entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno == socket.EAI_AGAIN:  # The network is down, which is not the model's doing.
            raise
        raise ActionError("there is no such host") from error
    return [str(entry[4][0]) for entry in entries]


def _is_public(text: str) -> bool:
    """Returns whether an IP address is public. One that wraps an IPv4 address goes by that."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(int(address) % 2**32) if address in _NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return _is_public(str(inner))
        if address.is_site_local:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved)


def _text_of(answer: Answer) -> str:
    """Returns a response's text, without markup or blank lines."""
    if answer.status != 200:
        raise ActionError(f"the page answered HTTP {answer.status}")
    declared = answer.headers.get("Content-Type", "text/html")
    kind = declared.partition(";")[0].strip().lower()
    if not (kind.startswith("text/") or kind.endswith(("json", "xml"))):
        raise ActionError(f"the page is not text, but {kind[:60]}")
    _, text = html_to_unicode(declared, answer.body[:_MAX_BYTES])
    if "html" in kind:
        parser = _VisibleText()
        parser.feed(text)
        parser.close()
        text = "".join(parser.pieces)
    return "\n".join(filter(None, (" ".join(line.split()) for line in text.splitlines())))


class _VisibleText(HTMLParser):
    """Collects the text of a page that a reader sees, with a line break around each block."""

    _HIDDEN = ("script", "style", "noscript", "template", "svg", "nav")
    _BLOCK = re.compile(r"p|div|br|li|tr|t[dh]|h\d|title|section|article|pre|blockquote|d[dt]")

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._hidden_depth = 0

    def handle_starttag(self, tag: str, attrs: list) -> None:
        if tag in self._HIDDEN:
            self._hidden_depth += 1
        self.pieces.append("\n" if self._BLOCK.fullmatch(tag) else "")

    def handle_endtag(self, tag: str) -> None:
        if tag in self._HIDDEN and self._hidden_depth:
            self._hidden_depth -= 1
        self.pieces.append("\n" if self._BLOCK.fullmatch(tag) else "")

    def handle_data(self, data: str) -> None:
        if not self._hidden_depth:
            self.pieces.append(data.replace("\n", " "))
