"""The client against a scripted server, and the server against a plain HTTP client."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from jaxagents.retrieval import server
from jaxagents.retrieval.batching import BatchedSearch
from jaxagents.retrieval.client import RemoteRetriever
from jaxagents.retrieval.opening import open_retriever
from jaxagents.retrieval.server import index_server
from jaxagents.support import web
from jaxagents.support.serving import listen
from jaxagents.support.web import BadReply, ServerFailed, ServerUnreachable
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage
from tests.servers import answering

PASSAGES = [Passage('"Heroes"\nII', "A song.\nBy Bowie.", "0"), Passage("", "A song.", "1")]
NO_HITS = (200, b'{"result": [[]]}')


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(web, "_FIRST_PAUSE", 0.01)


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(http_server):
            threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
            stack.enter_context(http_server)
            stack.callback(http_server.shutdown)
            return f"http://127.0.0.1:{http_server.server_port}"

        yield start


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def serve(retriever):
            (listener, url), running = listen("127.0.0.1", 0), index_server(retriever)
            url += "/retrieve"
            thread = threading.Thread(target=running.run, args=([listener],), daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, running, "should_exit", True)
            return url

        yield serve


@pytest.fixture
def scripted(start):
    """Starts a server that gives these replies in turn, and then the last one for ever."""
    over = threading.Event()

    def scripted(*replies):
        requests = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                requests.append((self.path, json.loads(body)))
                reply = replies[min(len(requests), len(replies)) - 1]
                if reply == "silence":
                    over.wait()
                elif reply == "trickle":
                    self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                    with suppress(ConnectionError):
                        while not over.wait(0.01):
                            self.wfile.write(b" ")
                elif reply != "hang up":
                    self.wfile.write(b"HTTP/1.0 %d X\r\n\r\n%s" % reply)

        return start(ThreadingHTTPServer(("127.0.0.1", 0), Handler)), requests

    yield scripted
    over.set()


def test_client_speaks_the_search_r1_protocol(scripted):
    documents = [{"id": 7, "contents": '"Paris"\nA city.\nIn France.'}, {"contents": "No title"}]
    result = [[{"document": document, "score": 0.5} for document in documents]]
    url, requests = scripted((200, json.dumps({"result": result}).encode()))
    hits, blank = open_retriever(url).search(["paris", " "], 2)
    assert requests == [("/retrieve", {"queries": ["paris"], "topk": 2, "return_scores": True})]
    assert hits == [Passage("Paris", "A city.\nIn France."), Passage("", "No title")]
    assert (hits[0].id, hits[0].score, blank) == ("7", 0.5, [])


def test_no_hits_is_an_answer(scripted):
    url, requests = scripted(NO_HITS)
    assert RemoteRetriever(url).search(["q"], 3) == [[]]
    assert len(requests) == 1


@pytest.mark.parametrize(
    ("reply", "error", "cause", "tries"),
    [
        ((500, b"out of memory"), ServerFailed, "HTTP 500: 'out of memory'", 3),
        ((404, b""), ServerFailed, "HTTP 404", 1),
        ((200, b"<html>"), BadReply, "did not send JSON: '<html>'", 1),
        ((200, b"[" * 100_000), BadReply, "did not send JSON", 1),
        ((200, b'{"result": []}'), BadReply, "another shape", 1),
        ((200, b'{"result": [""]}'), BadReply, "another shape", 1),
        ((200, b'{"result": [[{"document": {}, "score": 1}]]}'), BadReply, "contents", 1),
    ],
)
def test_failures_are_told_apart(scripted, reply, error, cause, tries):
    url, requests = scripted(reply)
    with pytest.raises(error, match=cause):
        RemoteRetriever(url).search(["q"], 3)
    assert len(requests) == tries


def test_passing_trouble_is_retried(scripted):
    url, _ = scripted("hang up", (503, b""), (500, b""), NO_HITS)
    assert RemoteRetriever(url).search(["q"], 3) == [[]]


@pytest.mark.parametrize("reply", ["silence", "trickle", "hang up"])
def test_the_deadline_ends_a_search(scripted, reply):
    url, _ = scripted(reply)
    with pytest.raises(ServerUnreachable, match="no answer"):
        RemoteRetriever(url, deadline=0.2, timeout=0.2).search(["q"], 3)


def test_an_error_does_not_show_the_password():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}/retrieve?key=hunter2"
        with pytest.raises(ServerUnreachable, match=r"127\.0\.0\.1") as caught:
            RemoteRetriever(url, deadline=0.05).search(["q"], 1)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("url", ["http://", "http://127.0.0.1:port"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(UserError, match="URL"):
        open_retriever(url)


def test_server_speaks_the_search_r1_protocol(serve):
    local = open_retriever([Passage("Paris", "A city.", "7")])
    url = serve(local)
    request = {"queries": ["city", "river"], "topk": 3, "return_scores": True}
    [hit], none = httpx.post(url, json=request).json()["result"]
    assert (hit["document"]["id"], hit["document"]["contents"]) == ("7", '"Paris"\nA city.')
    assert (hit["score"], none) == (local.search(["city"], 1)[0][0].score, [])
    assert httpx.post(url, json={"queries": ["city"]}).json()["result"] == [[hit["document"]]]


def test_served_hits_equal_local_ones(serve):
    local = open_retriever([*PASSAGES, Passage("", "A song \ud800", "2")])
    queries = ["song", "bowie \ud800", "nothing", "song"]
    assert open_retriever(serve(local)).search(queries, 5) == local.search(queries, 5)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b'{"queries": "song"}', 400),
        (b'{"queries": ["song"], "topk": -1}', 400),
        (b'{"queries": ["song"], "topk": 1000000}', 400),
        (b'{"queries": ["song"], "topk": true}', 400),
        (b" " * 101, 413),
        ([b" " * 60] * 2, 413),
    ],
)
def test_server_refuses_a_bad_request(serve, monkeypatch, body, status):
    monkeypatch.setattr(server, "MAX_REQUEST_BYTES", 100)
    reply = httpx.post(serve(open_retriever(PASSAGES)), content=body)
    assert (reply.status_code, list(reply.json())) == (status, ["error"])


def test_a_wrong_path_or_method_is_told_the_right_one(serve):
    url = serve(open_retriever(PASSAGES))
    for reply, status in ((httpx.get(url), 405), (httpx.post(f"{url}s"), 404)):
        assert reply.status_code == status
        assert "POST to /retrieve" in reply.json()["error"]


def test_a_port_in_use_is_named():
    with listen("127.0.0.1", 0)[0] as first:
        port = first.getsockname()[1]
        with pytest.raises(UserError, match=str(port)):
            listen("127.0.0.1", port)


def search_together(remote, queries):
    async def run():
        search = BatchedSearch(remote)
        return await asyncio.gather(*(search([q], 1) for q in queries), return_exceptions=True)

    return asyncio.run(run())


def test_a_query_that_breaks_the_server_fails_alone(serve):
    class Fragile:
        def search(self, queries, k):
            if "break" in queries:
                raise RuntimeError("broken")
            return [[Passage(query, "")] for query in queries]

    broken, *others = search_together(RemoteRetriever(serve(Fragile())), ["break", *"abcdef"])
    assert isinstance(broken, ServerFailed)
    assert others == [[[Passage(query, "")]] for query in "abcdef"]


@pytest.mark.parametrize("reply", ["silence", (504, b"")])
def test_a_request_that_may_still_be_running_is_not_sent_again(scripted, reply):
    url, requests = scripted(reply)
    outcomes = search_together(RemoteRetriever(url, deadline=3, timeout=0.5), "abcdefg")
    assert {type(outcome) for outcome in outcomes} == {ServerUnreachable}
    assert [request["queries"] for _, request in requests] == [list("abcdefg")]


@pytest.mark.parametrize("clients", [1, 7])
def test_requests_to_another_kind_of_server_never_overlap(serve, clients):
    index, overlap = threading.Lock(), threading.Event()

    def unguarded(request):
        if index.acquire(blocking=False):
            overlap.wait(0.05)
            index.release()
        else:
            overlap.set()
        return {"result": [[]]}

    with answering(unguarded) as (url, sent), ThreadPoolExecutor(7) as pool:
        front = url if clients == 1 else serve(open_retriever(url))  # Hosts share our server.
        remotes = [RemoteRetriever(front) for _ in range(clients)]
        list(pool.map(lambda n: remotes[n % clients].search([f"q{n}"], 1), range(7)))
    assert (len(sent), overlap.is_set()) == (7, False)


def test_our_own_server_takes_requests_together(serve):
    both = threading.Barrier(2, timeout=30)

    class Meeting:
        def search(self, queries, k):
            if queries != ["first"]:
                both.wait()
            return [[]]

    remote = RemoteRetriever(serve(Meeting()))
    remote.search(["first"], 1)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda query: remote.search([query], 1), "ab")) == [[[]], [[]]]
