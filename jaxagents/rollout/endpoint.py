"""Asks an OpenAI-compatible server for a role's replies. They are text, so are never trained on."""

import asyncio
import json
import os
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from jaxagents.config.schema import default_of
from jaxagents.support.threads import Worker
from jaxagents.support.web import ServerFailed, ServerUnreachable, Service, is_rate_limit
from jaxagents.text.forms import KNOWN_TAGS
from jaxagents.text.replies import before_stop, call_id
from jaxagents.text.thoughts import THINK
from jaxagents.types.engine import Choices, Completion, Request
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Reply, ToolCall

_MOST_IN_FLIGHT = 64
_ORNAMENTS = " \t\n.!*`'\""
"""A reply may have these characters around a choice, as in `**Right.**`."""


class Endpoint:
    """An Endpoint is one model on a server. Making one checks its settings, and sends nothing.

    Args:
        url: The server's address. `/v1` is added if it has no path.
        model: The server's name for the model.
        key_variable: The environment variable that holds the API key, if the server needs one.
        fields: Which of `max_tokens`, `max_completion_tokens`, `temperature` and `seed` are sent.
        timeout: The seconds that a request may take, from when it is its turn to be sent.
    """

    def __init__(
        self,
        url: str,
        model: str,
        key_variable: str = "",
        fields: Sequence[str] = default_of("role.request_fields"),
        timeout: float = 120,
    ) -> None:
        if not url or not model:
            raise UserError("A role with weights=endpoint needs a `url` and a `model`.")
        key = os.environ.get(key_variable, "").strip()
        if key_variable and not key:
            raise UserError(f"The environment variable {key_variable} holds no API key.")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        service = Service("The endpoint", url, deadline=timeout, timeout=timeout, headers=headers)
        path = service.url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        service.url = service.url.copy_with(path=f"{path}/chat/completions")
        self._service, self._model, self._fields = service, model, fields
        self._turns = asyncio.Semaphore(_MOST_IN_FLIGHT)
        self._last_unreachable: ServerUnreachable | None = None

    async def complete(self, request: Request) -> Completion:
        """Returns the server's reply to a request, or its outage as the completion's `error`.

        If the server proves unreachable while a request waits for its turn, that one gives up too.
        """
        unreachable_before = self._last_unreachable
        async with self._turns:
            if self._last_unreachable is not unreachable_before:
                return Completion(error=str(self._last_unreachable))
            # A thread of its own waits for no tool, and cannot delay the exit if the server hangs.
            with closing(Worker()) as thread:
                return await thread.run(self._post, request)

    def _post(self, request: Request) -> Completion:
        try:
            return Completion(reply=self._read(request, self._service.post(self._body(request))))
        except OSError as error:
            if isinstance(error, ServerUnreachable):
                self._last_unreachable = error
            if isinstance(error, ServerFailed) and any(name in str(error) for name in self._fields):
                return Completion(error=f"{error} The role's request_fields says what is sent.")
            return Completion(error=str(error), rate_limited=is_rate_limit(error))

    def _body(self, request: Request) -> dict[str, Any]:
        """Returns the JSON body of the chat completion that stands for a request."""
        *earlier, last = request.messages()
        last = {**last, "content": last["content"] + _instruction(request)}
        values = {
            "max_tokens": request.max_tokens,
            "max_completion_tokens": request.max_tokens,
            "temperature": request.temperature,
            "seed": request.seed % 2**31,
        }
        body: dict[str, Any] = {"model": self._model, "messages": [*earlier, last]}
        body |= {name: values[name] for name in self._fields}
        if request.top_p < 1:
            body["top_p"] = request.top_p
        if request.top_k:
            body["top_k"] = request.top_k
        if request.tools:
            body["tools"] = request.tools
        if request.must_call:
            body["tool_choice"] = "required"
        if request.schema is not None:
            form = {"name": "reply", "schema": request.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": form}
        return body

    def _read(self, request: Request, body: Any) -> Reply:
        """Returns the reply in a response's body. A body of another shape raises `BadReply`."""
        try:
            choice = body["choices"][0]
            message = choice["message"]
            content = message["content"] or ""
            reasoning = message.get("reasoning_content") or message.get("reasoning")
            tags = next((t for t in KNOWN_TAGS if t.open in content or t.close in content), THINK)
            # If the server's template opened the thought, only its end is in the reply.
            thought, text = tags.split(content, opened=not reasoning and tags.close in content)
            functions = [call["function"] for call in message.get("tool_calls") or ()]
            called = [(function["name"], function["arguments"]) for function in functions]
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise self._service.other_shape(error, body) from error
        after_prefix = text.strip().removeprefix(request.prefix.strip()).lstrip()
        # Stop strings are applied here, as a server would also stop inside the prefix.
        text = before_stop(after_prefix, request.stop)
        cut = choice.get("finish_reason") == "length" and text == after_prefix
        picked: tuple[int, ...] = ()
        if (choices := request.choices) and not cut:
            picked = _picked(text, choices)
            text = ", ".join(choices.texts[index] for index in picked) or text
        thinking = str(thought or reasoning or "").strip()
        reply = Reply(text.strip(), thinking, cut, picked, prefix=request.prefix)
        try:
            calls = [
                ToolCall.of(call_id(request.seed, n), name, {**json.loads(arguments or "{}")})
                for n, (name, arguments) in enumerate(called)
            ]
        except (ValueError, TypeError):
            return replace(reply, malformed="its arguments are no JSON object")
        return replace(reply, calls=tuple(calls))


def _instruction(request: Request) -> str:
    """Returns the words that ask for a request's choices or prefix, which the protocol lacks."""
    if choices := request.choices:
        how_many = "one" if choices.count == 1 else f"{choices.count}, a line each,"
        listed = "\n".join(choices.texts)
        return f"\n\nReply with exactly {how_many} of these, and nothing else:\n{listed}"
    return f"\n\nBegin your reply with: {request.prefix.strip()}" if request.prefix else ""


def _picked(text: str, choices: Choices) -> tuple[int, ...]:
    """Returns the indices of the choices that a reply names, or none if it says anything else."""

    def bare(words: str) -> str:
        return words.strip(_ORNAMENTS).casefold()

    index_of = {bare(choice): index for index, choice in enumerate(choices.texts)}
    lines = re.split("\n+", text.strip()) if choices.count > 1 else [text]
    named = list(map(bare, lines))
    if len(named) == len(set(named)) == choices.count and all(name in index_of for name in named):
        return tuple(index_of[name] for name in named)
    return ()
