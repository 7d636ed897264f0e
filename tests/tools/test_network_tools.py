import socket
import time

import httpx
import pytest

from jaxagents import ActionError, Passage, UserError
from jaxagents.support.web import Answer, BadReply, ServerFailed
from jaxagents.tools import pages
from jaxagents.tools.pages import read_page
from jaxagents.tools.web_search import web_search, wikipedia
from tests.servers import answering

HTML = {"Content-Type": "text/html; charset=latin-1"}


def test_wikipedia_gives_openings_in_the_order_of_the_search():
    found = [{"title": "B", "index": 2, "extract": "b"}, {"title": "A", "index": 1, "extract": "a"}]
    answers = ({"query": {"pages": found}}, {"batchcomplete": True}, {"error": {"code": "lag"}})
    with answering(*answers) as (url, requests):
        assert wikipedia("a & b=c", url=url) == [Passage("A", "a"), Passage("B", "b")]
        assert wikipedia("nothing", url=url) == []
        with pytest.raises(BadReply, match="lag"):
            wikipedia("q", url=url)
    expected = {"gsrsearch": "a & b=c", "generator": "search", "formatversion": "2"}
    assert expected.items() <= requests[0].query.items()


@pytest.mark.parametrize(
    ("provider", "header", "body"),
    [
        (
            "brave",
            "X-Subscription-Token",
            {
                "type": "search",
                "web": {
                    "results": [{"title": "T", "url": "u", "description": "<strong>x</strong>"}]
                },
            },
        ),
        ("serper", "X-API-KEY", {"organic": [{"title": "T", "link": "u", "snippet": "x"}]}),
        ("searxng", None, {"results": [{"title": "T", "url": "u", "content": "x"}] * 2}),
    ],
)
def test_each_provider_is_asked_in_its_own_way(provider, header, body, monkeypatch):
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", "hunter2")
    with answering((429, b"", {}), body, {"other": 1}, (401, b"bad key hunter2", {})) as (
        url,
        sent,
    ):
        assert web_search("q r", provider=provider, url=url, hits=1) == [Passage("T", "u x")]
        with pytest.raises(BadReply, match="another shape"):
            web_search("q", provider=provider, url=url)
        with pytest.raises(ServerFailed, match="401") as refused:
            web_search("q", provider=provider, url=url)
    assert (sent[1].json or sent[1].query)["q"] == "q r"
    assert not header or (sent[1].headers[header] == "hunter2" not in str(refused.value))


def test_pauses_double_and_are_as_long_as_the_server_asks(monkeypatch):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    busy = (503, b"", {})
    with answering(busy, (429, b"", {"Retry-After": "7"}), *[busy] * 5, {}) as (url, _):
        assert wikipedia("q", url=url) == []
    assert pauses == pytest.approx([0.1, 7, 0.4, 0.8, 1.6, 2, 2])


def test_a_pause_that_would_pass_the_deadline_is_not_begun():
    with answering((429, b"later", {"Retry-After": "41"}), {}) as (url, sent):
        with pytest.raises(ServerFailed, match="HTTP 429: 'later'"):
            wikipedia("q", url=url)
        assert len(sent) == 1


def test_a_provider_without_its_key_is_refused_at_the_start(monkeypatch):
    monkeypatch.delenv("BRAVE_API_KEY", raising=False)
    with pytest.raises(UserError, match="BRAVE_API_KEY"):
        web_search.check(provider="brave")


def test_a_page_is_read_as_text_through_a_redirect():
    page = "<title>Caf\xe9</title><script>x<y</script><p>One\n&amp; <b>two</b><p>Three"
    with answering((302, b"", {"Location": "/moved"}), (200, page.encode("latin-1"), HTML)) as (
        url,
        sent,
    ):
        assert read_page(url, allow_private=True) == "Caf\xe9\nOne & two\nThree"
    assert sent[1].path == "/moved"


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("text/html", "<p>Привет".encode()),
        ("Text/HTML; Charset=KOI8-R", "<p>Привет".encode("koi8-r")),
        ("text/html", '<meta charset="windows-1251"><p>Привет'.encode("cp1251")),
        ("text/plain", "Привет".encode("utf-16")),
        ("text/plain; charset=unheard-of", "Привет".encode()),
        ("text/plain; charset=hex", "Привет".encode()),
    ],
)
def test_a_page_is_read_in_the_encoding_that_it_declares(kind, body):
    with answering((200, body, {"Content-Type": kind})) as (url, _):
        assert read_page(url, allow_private=True) == "Привет"


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((404, b"", {}), "HTTP 404"),
        ((200, b"%PDF", {"Content-Type": "application/pdf"}), "not text"),
        ((302, b"", {"Location": "/again"}), "too often"),
        ((302, b"", {"Location": "file:///etc/hosts"}), "must start with http"),
    ],
)
def test_a_page_that_cannot_be_read_is_the_models_mistake(answer, cause):
    with answering(answer) as (url, _), pytest.raises(ActionError, match=cause):
        read_page(url, allow_private=True)


def test_a_huge_page_is_cut(monkeypatch):
    monkeypatch.setattr(pages, "_MAX_BYTES", 1000)
    with answering((200, b"x" * 50_000, HTML)) as (url, _):
        assert len(read_page(url, allow_private=True)) == 1000


@pytest.fixture
def offline(monkeypatch):
    """Names resolve from a table and requests are only recorded, so nothing is sent."""
    hosts, sent = {"public.test": ["93.184.216.34"]}, []

    def resolve(host, *args, **kwargs):
        return [(0, 0, 0, "", (address, 0)) for address in hosts.get(host, [host])]

    def record(http, method, url, seconds, limit, **request):
        sent.append((str(url), request["headers"]["Host"]))
        return Answer(302, httpx.Headers({"Location": "http://inner.test/"}), b"")

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(pages, "fetch", record)
    return hosts, sent


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "10.1.2.3", "192.168.0.1", "169.254.1.1", "100.64.0.1", "0.0.0.0", "::1"),
        *("fd00::1", "fe80::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:7f00:1::", "224.0.0.1"),
    ],
)
def test_private_addresses_are_refused_also_after_a_redirect(offline, address):
    hosts, sent = offline
    hosts["inner.test"] = ["93.184.216.34", address]
    literal = f"[{address}]" if ":" in address else address
    for url in (f"http://{literal}/", "http://inner.test/", "https://public.test/a"):
        with pytest.raises(ActionError, match="private or local"):
            read_page(url)
    assert sent == [("https://93.184.216.34/a", "public.test")]
