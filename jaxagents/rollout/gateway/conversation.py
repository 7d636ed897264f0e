"""Turns the requests of one episode's agent into calls of its tree."""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from jaxagents.rollout.gateway.request import Answer, ChatRequest
from jaxagents.rollout.gateway.server import Caller
from jaxagents.rollout.replay import Use
from jaxagents.rollout.scope import EpisodeState, Scope, TooManyCalls
from jaxagents.text.chat import PromptOverflow
from jaxagents.text.prompts import text_of
from jaxagents.types.engine import Request
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Call, Place

_NAME_BITS = 40


@dataclass
class _Exchange:
    """Holds the calls that answer one request, and the latest client that asked for them."""

    caller: Caller
    calls: asyncio.Future[list[Call]]


class Conversation:
    """Gives each request of an agent a place and parents, neither of which the agent declares.

    Requests may arrive in any order. So a call's place is a hash of its content, and of how many
    equal requests came before it. Its parents are the replies that its messages quote.

    Args:
        state: The episode.
        scope: The scope that opened the gateway.
        place: The gateway's place in that scope. The places of its calls begin with it.
    """

    def __init__(self, state: EpisodeState, scope: Scope, place: Place) -> None:
        self._state, self._scope, self._place = state, scope, place
        self.returned: list[Call] = []
        """These are the calls that have been answered so far."""
        self._exchanges: dict[bytes, list[_Exchange]] = {}
        self._call_counts = Counter[bytes]()
        self._use_counts = Counter[bytes]()
        self._asked_places: set[Place] = set()
        self._calls_by_reply: dict[tuple, list[Call]] = {}

    async def answer(self, chat: ChatRequest, caller: Caller) -> Answer:
        """Returns the replies to a request. A client's retry gets those of its first try."""
        repeated: list[Call] = []
        messages = []
        for message in chat.messages:
            if call := self._call_repeated_by(message):
                repeated.append(call)
                message = message | {"content": call.reply}  # So it keeps its sampled ids.
            messages.append(message)
        if not chat.n:
            return count_tokens(self._state, chat._replace(messages=messages))
        request = self._state.request(chat.model, messages, chat.options)
        content = hashlib.blake2b(repr((request.role, request.inputs)).encode()).digest()
        equal = self._exchanges.setdefault(content + bytes([chat.n]), [])
        if caller.is_retry and equal:
            exchange = next((earlier for earlier in equal if earlier.caller.has_left), equal[-1])
            exchange.caller = caller
        else:
            if self._call_counts.total() + chat.n > self._state.config.max_calls:
                raise TooManyCalls(f"The episode went past {self._state.config.max_calls} calls.")
            parents = self._quoted(chat.messages, repeated) or self._scope.latest
            places = [(*self._place, _next_name(content, self._call_counts)) for _ in range(chat.n)]
            self._asked_places.update(places)
            spawn = self._state.replay.scheduler.spawn
            tasks = [spawn(self._call(place, parents, request)) for place in places]
            equal.append(exchange := _Exchange(caller, asyncio.gather(*tasks)))
        calls = await asyncio.shield(exchange.calls)
        for call in calls:
            key = _reply_key(call.reply.text, chat.shown_calls(call.reply))
            self._calls_by_reply.setdefault(key, []).append(call)
        return Answer.of(chat, calls, self._state.config.vocabulary(chat.model))

    def place_of(self, use: Use) -> Place:
        """Returns the place of a tool's use, which like a call is known by its content."""
        content = repr((use.name, use.arguments)) + use.lineage
        name = _next_name(content.encode(), self._use_counts)
        return *self._place, self._index_after(self.returned), name

    def _index_after(self, calls: Sequence[Call]) -> int:
        """Returns an index that sorts after these calls. Its low bits are left free for a name."""
        indices = [call.place[-1] for call in calls if call.place[:-1] == self._place]
        depth = max(indices, default=0) >> _NAME_BITS
        return (depth + 1) << _NAME_BITS

    async def _call(self, place: Place, parents: Sequence[Call], request: Request) -> Call:
        # `Call.place` must sort a call after its parents, which a hash alone does not.
        shown_place = (*self._place, self._index_after(parents) | place[-1])
        call = await self._state.call(self._scope, place, parents, request, shown_place)
        self.returned.append(call)
        return call

    def _call_repeated_by(self, message: dict[str, Any]) -> Call | None:
        """Returns the call whose reply an assistant's message repeats, if there is one.

        Among equal replies, it prefers the one whose tool calls have the message's ids.
        """
        if message.get("role") != "assistant":
            return None
        with suppress(TypeError, KeyError, ValueError):  # Rendering will say what is wrong.
            tool_calls = message.get("tool_calls") or ()
            key = _reply_key(text_of(message.get("content")), tool_calls)
            if equal := self._calls_by_reply.get(key):
                ids = [tool_call.get("id") for tool_call in tool_calls]
                same_ids = [call for call in equal if [c.id for c in call.reply.calls] == ids]
                return min(same_ids or equal, key=lambda call: call.place)
        return None

    def _quoted(self, messages: Sequence[Mapping[str, Any]], repeated: list[Call]) -> list[Call]:
        """Returns the calls that the messages repeat or quote, without those calls' ancestors."""
        text = "\0".join(text_of(m.get("content")) for m in messages if m["role"] != "system")
        quoted = {*repeated, *(c for c in self.returned if c.reply.text and c.reply.text in text)}
        ancestors = _with_ancestors(parent for call in quoted for parent in call.parents)
        return sorted(quoted - ancestors, key=lambda call: call.place)

    def was_abandoned(self) -> bool:
        """Says whether the agent gave up on a call, as after a timeout."""
        exchanges = chain(*self._exchanges.values())
        return any(exchange.caller.has_left or not exchange.calls.done() for exchange in exchanges)

    def close(self) -> None:
        """Cancels the calls that are under way, and gives the episode any ancestors it lacks."""
        for exchange in chain(*self._exchanges.values()):
            # Reading a future's error keeps asyncio from warning that nobody did.
            exchange.calls.add_done_callback(lambda calls: calls.cancelled() or calls.exception())
            exchange.calls.cancel()
        # A shared call may have been sent after a reply that this episode never waited for.
        calls = self._state.episode.calls
        calls += _with_ancestors(calls) - set(calls)

    def check_replay(self) -> None:
        """Stops the run unless the agent has repeated every call that led to its branch's fork."""
        replay = self._state.replay
        if not (fork := replay.origins.get(self._state.branches)) or not fork.parents:
            return
        before = sorted(_with_ancestors(fork.parents), key=lambda call: call.place)
        expected = [(call.role, replay.places[call]) for call in before]
        for role, place in [*expected, (fork.role, fork.place)]:
            if place[:-1] == self._place and place not in self._asked_places:
                raise UserError(
                    f"The agent's call to {role!r} came with other content when it was run again "
                    f"for the fork at {fork.role!r}, so the agent is not deterministic. Keep "
                    "clocks and randomness out of its prompts, fork only at the start, or "
                    "set branching.rule=independent."
                )


def count_tokens(state: EpisodeState, chat: ChatRequest) -> Answer:
    """Returns an answer with no reply, and with the length of a prompt, however long it is."""
    try:
        return Answer([], len(state.request(chat.model, chat.messages, chat.options).prompt))
    except PromptOverflow as error:
        return Answer([], error.length)


def _next_name(content: bytes, counts: Counter[bytes]) -> int:
    """Returns a hash of this content and of how often it has come before, and counts it."""
    name = hashlib.blake2b(content + str(counts[content]).encode(), digest_size=_NAME_BITS // 8)
    counts[content] += 1
    return int.from_bytes(name.digest())


def _reply_key(text: str, tool_calls: Iterable[Mapping[str, Any]]) -> tuple:
    """Returns a key for a reply that is the same however a client spaces or orders its JSON."""
    key: list[Any] = [text.strip()]
    for tool_call in tool_calls:
        name, arguments = tool_call["function"]["name"], tool_call["function"]["arguments"]
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        key.append((name, json.dumps(parsed, sort_keys=True)))
    return tuple(key)


def _with_ancestors(calls: Iterable[Call]) -> set[Call]:
    """Returns these calls, and all that they depend on."""
    reached: set[Call] = set()
    waiting = list(calls)
    while waiting:
        if (call := waiting.pop()) not in reached:
            reached.add(call)
            waiting += call.parents
    return reached
