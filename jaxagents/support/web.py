"""Makes HTTP requests with a deadline, a size limit and bounded retries."""

import itertools
import json
import time
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple
from urllib.error import HTTPError

import httpx
import tenacity

from jaxagents.support.secrets import masked
from jaxagents.types.errors import UserError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_CONNECT_SECONDS = 5.0
_BUSY_STATUSES = {408, 429, 502, 503, 504, 529}
# A 500 is as likely the request's doing as the server's, and then waiting does not help.
_TRIES_AFTER_500 = 3

HEADERS = {"User-Agent": "jaxagents (a library for training LLM agents)"}


class ServerUnreachable(ConnectionError):
    """No answer came before the deadline."""


class ServerFailed(OSError):
    """The server answered with an error, whose HTTP code is in `status`."""

    status = 0


class BadReply(OSError):
    """The server answered with something other than its protocol's JSON."""


class Answer(NamedTuple):
    """Holds an HTTP response. A `body` that is over the size limit ends soon after it."""

    status: int
    headers: httpx.Headers
    body: bytes


def status_of(error: BaseException) -> int | None:
    """Returns the HTTP status that an error of urllib, requests, httpx or a client on them has."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    status = error.code if isinstance(error, HTTPError) else status
    return status if isinstance(status, int) else None


def is_rate_limit(error: BaseException) -> bool:
    """Returns whether an error, or its cause, is a server's answer of too many requests."""
    status = error.status if isinstance(error, ServerFailed) else status_of(error)
    return status == 429 or (error.__cause__ is not None and is_rate_limit(error.__cause__))


@cache
def client(use_proxies: bool) -> httpx.Client:
    """Returns a shared client, which may or may not go through the environment's proxies."""
    # With a limit, hung requests would leave no connection for the others.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=16)
    return httpx.Client(limits=limits, trust_env=use_proxies, headers=HEADERS)


def fetch(
    http: httpx.Client, method: str, url: httpx.URL, seconds: float, limit: int, **request: Any
) -> Answer:
    """Makes one request, which may take `seconds` and is read up to just past `limit` bytes.

    It follows no redirect, and raises httpx's errors.
    """
    seconds = max(seconds, _FIRST_PAUSE)
    end = time.monotonic() + seconds
    body = bytearray()
    timeout = httpx.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS))
    with http.stream(method, url, timeout=timeout, **request) as response:
        for piece in response.iter_bytes():
            body += piece
            # httpx times each read alone, so a trickle would go on for ever.
            if time.monotonic() > end:
                raise httpx.ReadTimeout("the reply came too slowly")
            if len(body) > limit:
                break
    return Answer(response.status_code, response.headers, bytes(body))


def _pause(tried: tenacity.RetryCallState) -> float:
    """Returns the seconds until the next try. They double, and are no fewer than Retry-After."""
    pause = tenacity.wait_exponential(multiplier=_FIRST_PAUSE, max=_LONGEST_PAUSE)(tried)
    if tried.outcome is None or tried.outcome.failed:
        return pause
    retry_after = tried.outcome.result().headers.get("Retry-After", "")
    return max(pause, float(retry_after)) if retry_after.isdecimal() else pause


class Service:
    """Calls a JSON API, and tries again while the server is busy or out of reach.

    A call that fails raises `ServerUnreachable`, `ServerFailed` or `BadReply`.

    Args:
        name: What error messages call the service.
        deadline: The seconds that all tries of a call may take together.
        timeout: The seconds that one try may take.
        max_megabytes: The size of the largest reply that is accepted.
        headers: Extra headers. Their values are taken for secrets, and masked in errors.
        waits_out: Gives each try its whole `timeout`, and makes no further try after one that the
            server may still be working on.
    """

    def __init__(
        self,
        name: str,
        url: str,
        *,
        deadline: float,
        timeout: float,
        max_megabytes: int = 8,
        headers: Mapping[str, str] | None = None,
        waits_out: bool = False,
    ) -> None:
        try:
            self.url = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise UserError(f"{name}'s URL is not valid: {error}") from error
        if not self.url.host or self.url.scheme not in ("http", "https"):
            raise UserError(f"{name}'s URL names no host, or does not start with http(s)://.")
        # Errors end up in logs, which should not hold a password or a key.
        self.label = f"{name} at {self.url.copy_with(userinfo=b'', query=None)}"
        self._deadline, self._timeout, self._megabytes = deadline, timeout, max_megabytes
        self._waits_out = waits_out
        self._secrets = dict(headers or {})
        self._headers = {"Accept": "application/json", **self._secrets}
        # A cluster's proxy would look for a loopback address on its own machine.
        self._http = client(self.url.host not in ("localhost", "127.0.0.1", "::1"))

    def get(self, **params: Any) -> Any:
        """Returns the JSON reply to a GET with these query parameters."""
        return self._call("GET", self.url.copy_merge_params(params), headers=self._headers)

    def post(self, body: Any) -> Any:
        """Returns the JSON reply to a POST of this JSON value."""
        headers = {**self._headers, "Content-Type": "application/json"}
        return self._call("POST", self.url, content=json.dumps(body).encode(), headers=headers)

    def other_shape(self, error: Exception, body: Any) -> BadReply:
        """Returns the error to raise when reading the JSON reply `body` has led to `error`."""
        return BadReply(f"{self.label} sent JSON of another shape ({error!r}): {self._quote(body)}")

    def _call(self, method: str, url: httpx.URL, **request: Any) -> Any:
        started = time.monotonic()
        try:
            status, _, body = self._with_retries(method, url, request)
        except httpx.TransportError as error:
            reason = self._quote(repr(error))
            # The cause is left out, as it may show a key.
            raise ServerUnreachable(
                f"{self.label} gave no answer in {time.monotonic() - started:.0f} s: {reason}"
            ) from None
        except httpx.DecodingError as error:
            raise BadReply(f"{self.label} sent a reply that is damaged: {error}") from error
        if status != 200:
            failure = ServerFailed(f"{self.label} answered HTTP {status}: {self._quote(body)}")
            failure.status = status
            raise failure
        if len(body) > self._megabytes << 20:
            raise BadReply(f"{self.label} sent over {self._megabytes} MB.")
        try:
            return json.loads(body)
        except (ValueError, RecursionError) as error:
            raise BadReply(f"{self.label} did not send JSON: {self._quote(body)}") from error

    def _with_retries(self, method: str, url: httpx.URL, request: Mapping[str, Any]) -> Answer:
        """Returns the response to the last try, or raises its error."""
        end = time.monotonic() + self._deadline
        failures = itertools.count(1)

        def try_once() -> Answer:
            left = self._timeout if self._waits_out else end - time.monotonic()
            seconds = min(self._timeout, left)
            answer = fetch(self._http, method, url, seconds, self._megabytes << 20, **request)
            if self._waits_out and answer.status == 504:
                raise httpx.ReadTimeout("HTTP 504: a gateway gave up waiting")
            return answer

        def may_reconnect(error: BaseException) -> bool:
            may_still_run = self._waits_out and isinstance(error, httpx.ReadTimeout)
            return isinstance(error, httpx.TransportError) and not may_still_run

        def is_busy(answer: Answer) -> bool:
            if answer.status == 500:
                return next(failures) < _TRIES_AFTER_500
            return answer.status in _BUSY_STATUSES

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(may_reconnect) | tenacity.retry_if_result(is_busy),
            wait=_pause,
            stop=tenacity.stop_before_delay(self._deadline - _FIRST_PAUSE),
            retry_error_callback=lambda tried: tried.outcome and tried.outcome.result(),
        )(try_once)

    def _quote(self, body: Any) -> str:
        """Returns the start of a reply, fit to be quoted in an error."""
        text = body[:2000].decode(errors="replace") if isinstance(body, bytes) else str(body)
        # A server may echo the key that it refuses.
        keys = [value.removeprefix("Bearer ") for value in self._secrets.values()]
        return repr(masked(text, keys)[:200])
