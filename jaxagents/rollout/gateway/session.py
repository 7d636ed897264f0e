"""Gives an episode its key to the process's server, and ends it if its agent is stuck."""

import asyncio
import contextvars
import ipaddress
import secrets
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from urllib.parse import quote

from jaxagents.rollout.gateway.conversation import Conversation
from jaxagents.rollout.gateway.request import Answer, ChatRequest
from jaxagents.rollout.gateway.server import Caller, chat_app
from jaxagents.rollout.replay import Use
from jaxagents.rollout.scope import EpisodeState, TooManyCalls
from jaxagents.rollout.tools import blamed
from jaxagents.support.serving import http_server, listen
from jaxagents.types.errors import ActionError, Outage, UserError

_BLOCKED_SECONDS = 30
_BLOCKED = (
    "A blocking client was called from the team's own function, which stops the loop that would "
    "answer it. Use an async client, or `await asyncio.to_thread(agent, ...)`."
)
_sessions: dict[str, "Session"] = {}
"""These are the sessions that are open, by their API keys."""


@dataclass(frozen=True)
class Gateway:
    """Holds what a client needs to reach this episode's roles."""

    base_url: str
    api_key: str = field(repr=False)

    def url_of(self, role: str) -> str:
        """Returns a `base_url` at which every request goes to one role, whatever its `model`."""
        return f"{self.base_url.removesuffix('/v1')}/roles/{quote(role, safe='')}/v1"


@cache
def _base_url(host: str, port: int) -> str:
    """Starts a server at the first call for each place to listen, and returns its address."""
    listener, url = listen(host, port)
    if ipaddress.ip_address(listener.getsockname()[0]).is_unspecified:
        url = f"http://{socket.gethostname()}:{listener.getsockname()[1]}"
    server = http_server(chat_app(_sessions.get))
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    return f"{url}/v1"


class Session:
    """A Session is one episode's gateway, and is the `Desk` that the episode's key opens.

    It passes each request from the server's thread to the teams' event loop. It also ends the
    episode if the agent makes too many calls, or falls silent for `rollout.tool_timeout`.
    """

    def __init__(self, state: EpisodeState) -> None:
        self._state = state
        self.conversation = Conversation(state, *state.next_place())
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._in_flight = 0
        self._ended_by: Exception | None = None
        self._refusal: ActionError | None = None
        """This is why the latest request was refused, if that was the episode's own doing."""
        self._running_uses: list[Use] = []
        self._key = f"sk-{secrets.token_urlsafe(24)}"
        self._roles: dict[str, str] = {}
        _sessions[self._key] = self
        state.replay.scheduler.detach()
        self._timer = self._new_timer()

    def gateway(self, models: Mapping[str, str], host: str, port: int) -> Gateway:
        """Returns the episode's address and key. The arguments are those of `Team.gateway`."""
        if not all(isinstance(name, str) for pair in models.items() for name in pair):
            raise UserError("The gateway's `models` maps names of models to names of roles.")
        self._roles |= models
        return Gateway(_base_url(host, port), self._key)

    def models(self) -> Sequence[str]:
        """Returns the roles that the config names, and those that have answered the agent."""
        answered = {call.role for call in self.conversation.returned}
        return sorted({*self._state.config.roles, *answered, *self._roles} - {"*"})

    @contextmanager
    def watching(self, use: Use) -> Iterator[None]:
        """Marks a tool as running, and sets `use.asked_roles` if a request arrives meanwhile.

        Until one does, the agent does not count as silent, since the tool has its own deadline.
        """
        self._running_uses.append(use)
        try:
            yield
        finally:
            self._running_uses.remove(use)
            self._restart_timer()

    async def answer(self, request: ChatRequest, caller: Caller) -> Answer:
        """Answers a request on the teams' event loop. If that is blocked, it stops the run."""
        scheduler = self._state.replay.scheduler
        if scheduler.is_blocked:
            raise UserError(_BLOCKED)
        if not caller.role:
            role = self._roles.get(request.model, self._roles.get("*", request.model))
            request = request._replace(model=role)
        begun = threading.Event()
        work = self._answer(request, caller, begun)
        # The scheduler tells from the context which episode the work belongs to.
        running = self._context.copy().run(asyncio.run_coroutine_threadsafe, work, self._loop)
        future = asyncio.wrap_future(running)
        try:
            await asyncio.wait([future], timeout=_BLOCKED_SECONDS)
            if not begun.is_set():
                scheduler.is_blocked = True
                self._loop.call_soon_threadsafe(scheduler.user_error, _BLOCKED)
                raise UserError(_BLOCKED)
            await asyncio.wait([future])
        finally:
            future.cancel()
        if future.cancelled():
            raise Outage("The episode has ended.")
        return future.result()

    async def _answer(self, request: ChatRequest, caller: Caller, begun: threading.Event) -> Answer:
        """Does the work of `answer`, on the teams' event loop."""
        begun.set()
        if self._key not in _sessions:
            raise Outage("The episode has ended.")
        self._in_flight += 1
        self._refusal = None
        for use in self._running_uses:
            use.asked_roles = True
        refused = False
        try:
            return await self.conversation.answer(request, caller)
        except (UserError, ActionError) as error:
            refused = True
            self._refusal = error if isinstance(error, ActionError) else None
            if isinstance(error, TooManyCalls):
                self._end(error)
            raise
        finally:
            self._in_flight -= 1
            if not refused:  # An agent whose requests are all refused counts as silent.
                self._restart_timer()

    def _restart_timer(self) -> None:
        if not self._timer.cancelled():
            self._timer.cancel()
            self._timer = self._new_timer()

    def _new_timer(self) -> asyncio.TimerHandle:
        """Returns a timer that ends the episode, unless a request or a tool is then under way."""
        seconds = self._state.config.tool_timeout

        def check() -> None:
            if self._in_flight or any(not use.asked_roles for use in self._running_uses):
                self._timer = self._new_timer()
            else:
                silence = f"The agent made no request for {seconds:g} s, and did not end."
                self._end(self._refusal or Outage(silence))

        return self._loop.call_later(seconds, check)

    def _end(self, cause: Exception) -> None:
        """Revokes the key and interrupts the team's function. `close` then returns the cause."""
        self._ended_by = self._ended_by or cause
        _sessions.pop(self._key, None)
        self._state.interrupt()

    def close(self, error: BaseException | None) -> BaseException | None:
        """Revokes the key, and returns the episode's error, given what its function raised."""
        _sessions.pop(self._key, None)
        self._timer.cancel()
        abandoned = self.conversation.was_abandoned()
        self.conversation.close()
        if self._ended_by:
            return self._ended_by
        if abandoned and (error is None or "Timeout" in type(error).__name__):
            return Outage("The agent gave up on a model call, as after a timeout.")
        if error is None:
            self.conversation.check_replay()
        is_ours = isinstance(error, UserError | ActionError | Outage)
        if isinstance(error, Exception | SystemExit) and not is_ours:
            return self._refusal or self._blamed(error)
        return error

    def _blamed(self, error: BaseException) -> BaseException:
        """Returns what to raise for an agent's own error: an outage, a failure, or the error.

        No reply can have caused an error before the first one, so that error stops the run.
        """
        verdict = blamed(self._state.config.team, error)
        if isinstance(verdict, Outage) or self._state.episode.calls:
            return verdict
        return error if isinstance(error, Exception) else UserError(str(verdict))
