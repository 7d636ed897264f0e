"""HTTP requests with a deadline, a size limit and bounded retries."""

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
_BUSY = {408, 429, 502, 503, 504, 529}
# A 500 is as likely the request's doing as the server's, and then waiting does not help.
_TRIES_AFTER_500 = 3

HEADERS = {"User-Agent": "jaxagents (a library for training LLM agents)"}


class ServerUnreachable(ConnectionError):
    """No answer came before the deadline."""


class ServerFailed(OSError):
    """The server answered with an error status."""

    status = 0


class BadReply(OSError):
    """The server answered with something other than its protocol's JSON."""


class Answer(NamedTuple):
    status: int
    headers: httpx.Headers
    body: bytes
    """It ends soon after the limit on its size."""


def status_of(error: BaseException) -> int | None:
    """Returns the HTTP status that an error of urllib, requests, httpx or a client on them has."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    status = error.code if isinstance(error, HTTPError) else status
    return status if isinstance(status, int) else None


def is_rate_limit(error: BaseException) -> bool:
    """Says whether an error, or its cause, is a server's answer of too many requests."""
    status = error.status if isinstance(error, ServerFailed) else status_of(error)
    return status == 429 or (error.__cause__ is not None and is_rate_limit(error.__cause__))


@cache
def client(use_proxies: bool) -> httpx.Client:
    # With a limit, hung requests would leave no connection for the others.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=16)
    return httpx.Client(limits=limits, trust_env=use_proxies, headers=HEADERS)


def fetch(
    http: httpx.Client, method: str, url: httpx.URL, seconds: float, limit: int, **request: Any
) -> Answer:
    """One try, which follows no redirect. It raises httpx's errors."""
    seconds = max(seconds, _FIRST_PAUSE)
    end, body = time.monotonic() + seconds, bytearray()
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
    """It doubles with each try, and is no shorter than the server asks."""
    pause = tenacity.wait_exponential(multiplier=_FIRST_PAUSE, max=_LONGEST_PAUSE)(tried)
    if tried.outcome is None or tried.outcome.failed:
        return pause
    asked = tried.outcome.result().headers.get("Retry-After", "")
    return max(pause, float(asked)) if asked.isdecimal() else pause


class Service:
    """A JSON API. It tries for `deadline` seconds in all, and up to `timeout` for each try.

    With `waits_out`, a try gets its whole `timeout`, and none follows one that may still run.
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
        return self._call("GET", self.url.copy_merge_params(params), headers=self._headers)

    def post(self, body: Any) -> Any:
        headers = {**self._headers, "Content-Type": "application/json"}
        return self._call("POST", self.url, content=json.dumps(body).encode(), headers=headers)

    def other_shape(self, error: Exception, body: Any) -> BadReply:
        return BadReply(f"{self.label} sent JSON of another shape ({error!r}): {self._shown(body)}")

    def _call(self, method: str, url: httpx.URL, **request: Any) -> Any:
        started = time.monotonic()
        try:
            status, _, body = self._with_retries(method, url, request)
        except httpx.TransportError as error:
            reason = self._shown(repr(error))
            # The cause is left out, as it may show a key.
            raise ServerUnreachable(
                f"{self.label} gave no answer in {time.monotonic() - started:.0f} s: {reason}"
            ) from None
        except httpx.DecodingError as error:
            raise BadReply(f"{self.label} sent a reply that is damaged: {error}") from error
        if status != 200:
            failure = ServerFailed(f"{self.label} answered HTTP {status}: {self._shown(body)}")
            failure.status = status
            raise failure
        if len(body) > self._megabytes << 20:
            raise BadReply(f"{self.label} sent over {self._megabytes} MB.")
        try:
            return json.loads(body)
        except (ValueError, RecursionError) as error:
            raise BadReply(f"{self.label} did not send JSON: {self._shown(body)}") from error

    def _with_retries(self, method: str, url: httpx.URL, request: Mapping[str, Any]) -> Answer:
        """What the last try gave or raised."""
        end, failures = time.monotonic() + self._deadline, itertools.count(1)

        def once() -> Answer:
            left = self._timeout if self._waits_out else end - time.monotonic()
            seconds = min(self._timeout, left)
            answer = fetch(self._http, method, url, seconds, self._megabytes << 20, **request)
            if self._waits_out and answer.status == 504:
                raise httpx.ReadTimeout("HTTP 504: a gateway gave up waiting")
            return answer

        def may_reconnect(error: BaseException) -> bool:
            may_still_run = self._waits_out and isinstance(error, httpx.ReadTimeout)
            return isinstance(error, httpx.TransportError) and not may_still_run

        def may_pass(answer: Answer) -> bool:
            if answer.status == 500:
                return next(failures) < _TRIES_AFTER_500
            return answer.status in _BUSY

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(may_reconnect) | tenacity.retry_if_result(may_pass),
            wait=_pause,
            stop=tenacity.stop_before_delay(self._deadline - _FIRST_PAUSE),
            retry_error_callback=lambda tried: tried.outcome and tried.outcome.result(),
        )(once)

    def _shown(self, body: Any) -> str:
        text = body[:2000].decode(errors="replace") if isinstance(body, bytes) else str(body)
        # A server may echo the key that it refuses.
        keys = [value.removeprefix("Bearer ") for value in self._secrets.values()]
        return repr(masked(text, keys)[:200])
