"""An episode's key to the one server on loopback, and what ends the episode for its agent."""

import asyncio
import contextvars
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

from jaxagents.rollout.gateway.conversation import Conversation, TooManyCalls
from jaxagents.rollout.gateway.protocol import Answer, ChatRequest
from jaxagents.rollout.gateway.server import Caller, chat_app
from jaxagents.rollout.replay import Use
from jaxagents.rollout.scope import EpisodeState
from jaxagents.rollout.tools import blamed
from jaxagents.support.serving import http_server, listen
from jaxagents.types.errors import ActionError, Outage, UserError
from jaxagents.types.tree import Place

_BLOCKED_SECONDS = 30
_BLOCKED = (
    "A blocking client was called from the team's own function, which stops the loop that would "
    "answer it. Use an async client, or `await asyncio.to_thread(agent, ...)`."
)
_sessions: dict[str, "Session"] = {}


@dataclass(frozen=True)
class Gateway:
    """What an OpenAI client needs to reach this episode's roles."""

    base_url: str
    api_key: str = field(repr=False)


@cache
def _base_url() -> str:
    listener, url = listen("127.0.0.1", 0)
    server = http_server(chat_app(_sessions.get))
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    return f"{url}/v1"


class Session:
    def __init__(self, state: EpisodeState) -> None:
        self._state, self._conversation = state, Conversation(state, *state.next_place())
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._in_flight, self._ending = 0, list[Exception]()
        self._refusal: ActionError | None = None
        """Why the latest request was refused, if that was the episode's own doing."""
        self._running_uses: list[Use] = []
        self.gateway = Gateway(_base_url(), f"sk-{secrets.token_urlsafe(24)}")
        _sessions[self.gateway.api_key] = self
        state.replay.scheduler.detach()
        self._timer = self._watch()

    def models(self) -> Sequence[str]:
        return sorted({*self._state.config.roles, *self._conversation.roles()})

    def place_of(self, use: Use) -> Place:
        """Returns where a tool's use stands in the tree, however the agent's tasks have raced."""
        return self._conversation.place_of(use)

    @contextmanager
    def watching(self, use: Use) -> Iterator[None]:
        """Sets `use.asked_roles` if a request arrives meanwhile. A tool has its own deadline."""
        self._running_uses.append(use)
        try:
            yield
        finally:
            self._running_uses.remove(use)
            self._restart_timer()

    async def answer(self, request: ChatRequest, caller: Caller) -> Answer:
        scheduler, begun = self._state.replay.scheduler, threading.Event()
        if scheduler.is_blocked:
            raise UserError(_BLOCKED)
        work = self._answer(request, caller, begun)
        context = self._context.copy()  # The work takes its part in the episode from this.
        future = asyncio.wrap_future(
            context.run(asyncio.run_coroutine_threadsafe, work, self._loop)
        )
        try:
            await asyncio.wait([future], timeout=_BLOCKED_SECONDS)
            if not begun.is_set():
                scheduler.is_blocked = True
                self._loop.call_soon_threadsafe(scheduler.crash, UserError(_BLOCKED))
                raise UserError(_BLOCKED)
            await asyncio.wait([future])
        finally:
            future.cancel()
        if future.cancelled():
            raise Outage("The episode has ended.")
        return future.result()

    async def _answer(self, request: ChatRequest, caller: Caller, begun: threading.Event) -> Answer:
        begun.set()
        if self.gateway.api_key not in _sessions:
            raise Outage("The episode has ended.")
        self._in_flight += 1
        self._refusal = None
        for use in self._running_uses:
            use.asked_roles = True
        refused = False
        try:
            return await self._conversation.answer(request, caller)
        except (UserError, ActionError) as error:
            refused = True
            self._refusal = error if isinstance(error, ActionError) else None
            if isinstance(error, TooManyCalls):
                self._end(error)
            raise
        finally:
            self._in_flight -= 1
            if not refused:  # Refusals alone keep no agent alive.
                self._restart_timer()

    def _restart_timer(self) -> None:
        if not self._timer.cancelled():
            self._timer.cancel()
            self._timer = self._watch()

    def _watch(self) -> asyncio.TimerHandle:
        seconds = self._state.config.tool_timeout

        def check() -> None:
            if self._in_flight or any(not use.asked_roles for use in self._running_uses):
                self._timer = self._watch()
            else:
                silence = f"The agent made no request for {seconds:g} s, and did not end."
                self._end(self._refusal or Outage(silence))

        return self._loop.call_later(seconds, check)

    def _end(self, cause: Exception) -> None:
        self._ending.append(cause)
        _sessions.pop(self.gateway.api_key, None)
        self._state.interrupt()

    def close(self, error: BaseException | None) -> BaseException | None:
        """The key dies. Returns what the episode ends in, given what the team's function raised."""
        _sessions.pop(self.gateway.api_key, None)
        self._timer.cancel()
        abandoned = self._conversation.was_abandoned()
        self._conversation.close()
        if self._ending:
            return self._ending[0]
        if abandoned and (error is None or "Timeout" in type(error).__name__):
            return Outage("The agent gave up on a model call, as after a timeout.")
        if error is None:
            self._conversation.check_replay()
        is_ours = isinstance(error, UserError | ActionError | Outage)
        if isinstance(error, Exception | SystemExit) and not is_ours:
            return self._refusal or self._blamed(error)
        return error

    def _blamed(self, error: BaseException) -> BaseException:
        """Returns what to raise for an agent's own error: an outage, a failure, or the error.

        No reply can have caused an error before the first one, so that error stops the run.
        """
        found = blamed(self._state.config.team, error)
        if isinstance(found, Outage) or self._state.episode.calls:
            return found
        return error if isinstance(error, Exception) else UserError(str(found))
