"""Runs the tool loop: asks a role, runs the tools that it calls, and shows it their results."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from jaxagents.rollout.agent.history import SUMMARY_REQUEST, History, Turn
from jaxagents.rollout.agent.toolset import Toolset
from jaxagents.rollout.asking import Options
from jaxagents.rollout.outages import CausedOutage
from jaxagents.rollout.replay import Sibling
from jaxagents.rollout.scope import CURRENT, EpisodeState, TooManyCalls
from jaxagents.support.describe import describe
from jaxagents.text.chat import PromptOverflow
from jaxagents.types.engine import Request
from jaxagents.types.errors import ActionError, BadParameter
from jaxagents.types.tree import Passage, Reply, ToolCall

_CONTEXTS = ("fail", "drop", "summarise")


@dataclass(frozen=True)
class Agent:
    """Holds the settings of one tool loop, which are the arguments of `Team.agent`."""

    state: EpisodeState
    role: str
    tools: Toolset
    turns: int = 20
    context: str = "fail"
    summariser: str | None = None
    summary_request: str = SUMMARY_REQUEST

    def __post_init__(self) -> None:
        if self.context not in _CONTEXTS:
            raise BadParameter("context", f"must be one of {', '.join(_CONTEXTS)}")
        if not (isinstance(self.turns, int) and self.turns > 0):
            raise BadParameter("turns", "must be a whole number above zero")

    async def run(self, prompt: Sequence[Any]) -> Reply:
        """Runs the loop in a scope of its own, and returns its last reply."""
        (reply,) = await self.state.gather(
            [self._loop(History.of(prompt))], [CURRENT.get().sibling]
        )
        return reply

    async def report(self, task: str) -> Reply | str:
        """Runs the loop as a sub-agent, and returns what its caller is told."""
        reply = await self.run([task])
        if reply.calls or reply.malformed:
            return f"It ran out of turns before it had finished. {reply.text}".strip()
        return reply

    async def _loop(self, history: History) -> Reply:
        for _ in range(self.turns):
            history, request = await self._fitted(history)
            reply = await self.state.ask(request, None)
            if not (reply.calls or reply.malformed):
                break
            history = history.then(await self._turn_of(reply))
        return reply

    async def _turn_of(self, reply: Reply) -> Turn:
        """Runs a reply's tool calls, and returns it with their results."""
        said = {"role": "assistant", "content": reply}
        if reply.malformed:
            error = f"Error: the tool call is malformed: {reply.malformed}"
            return said, {"role": "user", "content": error}
        results: dict[str, Any] = {}

        async def run_in_order(calls: Sequence[ToolCall]) -> None:
            for call in calls:
                scope = CURRENT.get()
                alike = [other.id for other in reply.calls if other.name == call.name]
                scope.sibling = Sibling(alike.index(call.id), len(alike), scope.latest)
                try:
                    results[call.id] = _as_content(await self.tools.call(call))
                except (CausedOutage, TooManyCalls):  # The episode has failed, whatever follows.
                    raise
                except ActionError as mistake:
                    results[call.id] = f"Error: {mistake}"

        await self.state.gather([*map(run_in_order, self._sequences(reply.calls))])
        return said, *(
            {"role": "tool", "tool_call_id": call.id, "content": results[call.id]}
            for call in reply.calls
        )

    def _sequences(self, calls: Sequence[ToolCall]) -> list[list[ToolCall]]:
        """Splits calls into lists that can run side by side, as they share no environment."""
        environments = {tool.name: tool.environments for tool in self.tools}
        groups: list[tuple[frozenset, list[int]]] = []
        for index, call in enumerate(calls):
            touched, indices = environments.get(call.name, frozenset()), [index]
            for group in [group for group in groups if group[0] & touched]:
                groups.remove(group)
                touched, indices = touched | group[0], indices + group[1]
            groups.append((touched, sorted(indices)))
        return [[calls[index] for index in indices] for _, indices in groups]

    async def _fitted(self, history: History) -> tuple[History, Request]:
        """Returns the history after making room in it, and the request for the next reply."""
        options = Options(tools=self.tools)
        while self.context != "fail" and history.turns:
            if request := self._request_if_it_fits(self.role, history.messages(), options):
                return history, request
            if len(history.turns) == 1:  # The latest results are too long by themselves.
                with suppress(PromptOverflow):
                    messages = history.trimmable().messages()
                    return history, self.state.request(self.role, messages, options)
            if self.context == "summarise":
                history = await self._summarised(history)
            else:
                # Each drop makes a new prefix, which must be computed anew. So drops are few.
                history = replace(history, turns=history.turns[max(len(history.turns) // 2, 1) :])
        return history, self.state.request(self.role, history.messages(), options)

    async def _summarised(self, history: History) -> History:
        """Summarises as many turns as the summariser can read. The latest stays, unless alone."""
        role = self.summariser or self.role
        # It is shown the tools, so that its prompt begins as the agent's and shares that prefix.
        options = Options(tools=self.tools, tool_choice="none")
        for count in range(max(len(history.turns) - 1, 1), 0, -1):
            older = replace(history, turns=history.turns[:count])
            prompt = older.summary_prompt(self.summary_request)
            if request := self._request_if_it_fits(role, prompt, options):
                break
        else:
            prompt = older.trimmable().summary_prompt(self.summary_request)
            request = self.state.request(role, prompt, options)
        summary = await self.state.ask(request, None)
        return History(history.opening, history.turns[count:], summary)

    def _request_if_it_fits(self, role: str, messages: list, options: Options) -> Request | None:
        """Returns a request whose prompt fits with nothing trimmed, or else None."""
        try:
            request = self.state.request(role, messages, options)
        except PromptOverflow:
            return None
        return None if request.trimmed else request


def _as_content(result: Any) -> Reply | str:
    """Returns a tool's result as a model reads it: as its own text if it has one, or as JSON."""
    if isinstance(result, Reply | str):
        return result
    if isinstance(result, list) and result and all(isinstance(item, Passage) for item in result):
        return "\n".join(map(str, result))
    has_its_own_text = type(result).__str__ is not object.__str__
    return str(result) if has_its_own_text else describe(result)
