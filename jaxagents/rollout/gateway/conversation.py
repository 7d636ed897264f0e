"""Turns the requests of one episode's agent into calls of its tree."""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from jaxagents.rollout.gateway.protocol import Answer, ChatRequest, shown_calls
from jaxagents.rollout.gateway.server import Caller
from jaxagents.rollout.replay import Use
from jaxagents.rollout.scope import EpisodeState, Scope
from jaxagents.text.prompts import text_of
from jaxagents.types.engine import Request
from jaxagents.types.errors import ActionError, UserError
from jaxagents.types.tree import Call, Place


@dataclass
class _Exchange:
    caller: Caller
    calls: asyncio.Future[list[Call]]


class Conversation:
    """A call's identity is its content, and how many equal ones came before it."""

    def __init__(self, state: EpisodeState, scope: Scope, place: Place) -> None:
        self._state, self._scope, self._place = state, scope, place
        self._exchanges: dict[bytes, list[_Exchange]] = {}
        self._equal = Counter[bytes]()
        self._equal_uses = Counter[bytes]()
        self._asked: set[Place] = set()
        self._returned: list[Call] = []
        self._saying: dict[tuple, list[Call]] = {}

    def roles(self) -> set[str]:
        return {call.role for call in self._returned}

    async def answer(self, asked: ChatRequest, caller: Caller) -> Answer:
        repeated: list[Call] = []
        messages = [self._with_sampled_ids(one, repeated) for one in asked.messages]
        request = self._state.request(asked.model, messages, asked.options)
        content = hashlib.blake2b(repr((request.role, request.inputs)).encode()).digest()
        equal = self._exchanges.setdefault(content + bytes([asked.n]), [])
        if caller.is_retry and equal:
            exchange = next((one for one in equal if one.caller.has_left), equal[-1])
            exchange.caller = caller
        else:
            if self._equal.total() + asked.n > self._state.config.max_calls:
                raise TooManyCalls(f"The episode went past {self._state.config.max_calls} calls.")
            parents = self._quoted(asked.messages, repeated) or self._scope.latest
            calls = [
                self._call(self._next_place(content), parents, request) for _ in range(asked.n)
            ]
            tasks = map(self._state.replay.scheduler.spawn, calls)
            equal.append(exchange := _Exchange(caller, asyncio.gather(*tasks)))
        replies = [call.reply for call in await asyncio.shield(exchange.calls)]
        for call in exchange.calls.result():
            said = _saying(call.reply.text, shown_calls(call.reply, asked.options))
            self._saying.setdefault(said, []).append(call)
        return Answer(replies, len(request.prompt), sum(len(reply.ids) for reply in replies))

    def _next_place(self, content: bytes) -> Place:
        self._asked.add(place := (*self._place, _numbered(content, self._equal)))
        return place

    def place_of(self, use: Use) -> Place:
        """Returns the place of a tool's use, which like a call is known by its content."""
        name = _numbered(repr((use.name, use.arguments)).encode(), self._equal_uses)
        return *self._place, self._after(self._returned), name

    def _after(self, calls: Sequence[Call]) -> int:
        """Returns a number that sorts after the places of `calls`, with 40 bits left for a name."""
        own = (one.place[-1] >> 40 for one in calls if one.place[:-1] == self._place)
        return (max(own, default=0) + 1) << 40

    async def _call(self, place: Place, parents: Sequence[Call], request: Request) -> Call:
        # The place that is shown sorts a call after its parents, whenever it arrived.
        shown = (*self._place, self._after(parents) | place[-1])
        call = await self._state.call(self._scope, place, parents, request, shown)
        self._returned.append(call)
        return call

    def _with_sampled_ids(self, message: dict[str, Any], repeated: list[Call]) -> dict[str, Any]:
        if message.get("role") != "assistant":
            return message
        with suppress(TypeError, KeyError, ValueError):  # Rendering will say what is wrong.
            given = message.get("tool_calls") or ()
            if same := self._saying.get(_saying(text_of(message.get("content")), given)):
                ids = [call.get("id") for call in given]
                call = min(same, key=lambda c: ([t.id for t in c.reply.calls] != ids, c.place))
                repeated.append(call)
                return message | {"content": call.reply}
        return message

    def _quoted(self, messages: Sequence[Mapping[str, Any]], repeated: list[Call]) -> list[Call]:
        """Those that no other of them depends on."""
        text = "\0".join(text_of(one.get("content")) for one in messages if one["role"] != "system")
        quoted = {*repeated, *(c for c in self._returned if c.reply.text and c.reply.text in text)}
        behind = _ancestors(parent for call in quoted for parent in call.parents)
        return sorted(quoted - behind, key=lambda call: call.place)

    def was_abandoned(self) -> bool:
        """Whether the agent gave up on a call, as after a timeout."""
        exchanges = (one for some in self._exchanges.values() for one in some)
        return any(one.caller.has_left or not one.calls.done() for one in exchanges)

    def close(self) -> None:
        for exchange in (one for some in self._exchanges.values() for one in some):
            exchange.calls.add_done_callback(lambda calls: calls.cancelled() or calls.exception())
            exchange.calls.cancel()
        # A shared call may have been sent after a reply that this episode never waited for.
        calls = self._state.episode.calls
        calls += _ancestors(calls) - set(calls)

    def check_replay(self) -> None:
        """An agent that has finished must have repeated all that came before its branch's fork."""
        replay = self._state.replay
        if not (fork := replay.origins.get(self._state.branches)) or not fork.parents:
            return
        before = sorted(_ancestors(fork.parents), key=lambda call: call.place)
        for role, place in [*((c.role, replay.places[c]) for c in before), (fork.role, fork.place)]:
            if place[:-1] == self._place and place not in self._asked:
                raise UserError(
                    f"The agent's call to {role!r} came with other content when it was run again "
                    f"for the fork at {fork.role!r}, so the agent is not deterministic. Keep "
                    "clocks and randomness out of its prompts, or fork only at the start."
                )


class TooManyCalls(ActionError):
    pass


def _numbered(content: bytes, equal: Counter[bytes]) -> int:
    """Returns 40 bits that name this content and how often it has come, and counts it."""
    name = hashlib.blake2b(content + str(equal[content]).encode(), digest_size=5)
    equal[content] += 1
    return int.from_bytes(name.digest())


def _saying(text: str, tool_calls: Iterable[Mapping[str, Any]]) -> tuple:
    """The same however a client has spaced or ordered the arguments."""

    def arguments(given: Any) -> str:
        return json.dumps(json.loads(given) if isinstance(given, str) else given, sort_keys=True)

    functions = (call["function"] for call in tool_calls)
    return text.strip(), *((one["name"], arguments(one["arguments"])) for one in functions)


def _ancestors(calls: Iterable[Call]) -> set[Call]:
    """With the calls themselves."""
    found, waiting = set[Call](), list(calls)
    while waiting:
        if (call := waiting.pop()) not in found:
            found.add(call)
            waiting += call.parents
    return found
