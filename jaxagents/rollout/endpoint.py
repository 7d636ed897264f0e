"""An OpenAI-compatible server as an engine. It gives text, so its roles are never trained."""

import json
import os
import re
import threading
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

from jaxagents.config.defaults import REQUEST_FIELDS
from jaxagents.support.web import ServerFailed, ServerUnreachable, Service, is_rate_limit
from jaxagents.text.replies import before_stop, call_id
from jaxagents.text.thoughts import KNOWN_TAGS, THINK
from jaxagents.types.engine import Choices, Completion, Request
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Reply, ToolCall

_AT_ONCE = 64
_ORNAMENTS = " \t\n.!*`'\""


class Endpoint:
    """A call's deadline starts at its turn. If the server is gone, those waiting give up too."""

    def __init__(
        self,
        url: str,
        model: str,
        key_variable: str = "",
        fields: Sequence[str] = REQUEST_FIELDS,
        timeout: float = 120,
    ) -> None:
        """It checks the settings, and sends nothing."""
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
        self._lock, self._threads = threading.Lock(), 0
        self._gone: ServerUnreachable | None = None
        self.counts = Counter[str]()
        """Empty, as the tokens are the server's."""
        self.reset()

    def reset(self) -> None:
        with self._lock:
            self._waiting = deque[tuple[Request, ServerUnreachable | None]]()
            self._finished = SimpleQueue[tuple[Request, Completion | Exception]]()

    def submit(self, request: Request) -> None:
        with self._lock:
            self._waiting.append((request, self._gone))
            if self._threads < _AT_ONCE:
                self._threads += 1
                # Unlike a pool's thread, it does not hold up the exit while a server hangs.
                threading.Thread(target=self._work, daemon=True).start()

    def advance(self) -> list[tuple[Request, Completion]]:
        request, done = self._finished.get()
        if isinstance(done, Exception):
            raise done
        return [(request, done)]

    def publish(self, weights: Mapping[str, Any], base: str | None = None) -> None:
        """The server keeps its own weights."""

    def withdraw(self, names: Sequence[str]) -> None:
        """It holds none of ours."""

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._threads -= 1
                    return
                (request, gone), finished = self._waiting.popleft(), self._finished
            try:
                done = (
                    self._complete(request)
                    if gone is self._gone
                    else Completion(error=str(self._gone))
                )
                finished.put((request, done))
            except Exception as error:
                finished.put((request, error))

    def _complete(self, request: Request) -> Completion:
        try:
            return Completion(reply=self._read(request, self._service.post(self._body(request))))
        except OSError as error:
            if isinstance(error, ServerUnreachable):
                self._gone = error
            if isinstance(error, ServerFailed) and any(name in str(error) for name in self._fields):
                return Completion(error=f"{error} The role's request_fields says what is sent.")
            return Completion(error=str(error), rate_limited=is_rate_limit(error))

    def _body(self, request: Request) -> dict[str, Any]:
        *earlier, last = request.messages()
        values = {
            "max_tokens": request.max_tokens,
            "max_completion_tokens": request.max_tokens,
            "temperature": request.temperature,
            "seed": request.seed % 2**31,
        }
        return {
            "model": self._model,
            "messages": [*earlier, {**last, "content": last["content"] + _instruction(request)}],
            **{name: values[name] for name in self._fields},
            **({"top_p": request.top_p} if request.top_p < 1 else {}),
            **({"top_k": request.top_k} if request.top_k else {}),
            **_structure(request),
        }

    def _read(self, request: Request, body: Any) -> Reply:
        try:
            choice = body["choices"][0]
            message, cut = choice["message"], choice.get("finish_reason") == "length"
            content = message["content"] or ""
            apart = message.get("reasoning_content") or message.get("reasoning")
            tags = next((t for t in KNOWN_TAGS if t.open in content or t.close in content), THINK)
            # If the server's template opened the thought, only its end is in the reply.
            thinking, text = tags.split(content, opened=not apart and tags.close in content)
            thinking = thinking or apart
            functions = [call["function"] for call in message.get("tool_calls") or ()]
            given = [(one["name"], one["arguments"]) for one in functions]
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise self._service.other_shape(error, body) from error
        whole = text.strip().removeprefix(request.prefix.strip()).lstrip()
        # Applied here, as a server would also stop inside the prefix.
        text = before_stop(whole, request.stop)
        cut &= text == whole
        picked: tuple[int, ...] = ()
        if (choices := request.choices) and not cut:
            picked = _picked(text, choices)
            text = ", ".join(choices.texts[index] for index in picked) or text
        reply = Reply(text.strip(), str(thinking or "").strip(), cut, picked, prefix=request.prefix)
        try:
            calls = [
                ToolCall.of(call_id(request.seed, n), name, {**json.loads(arguments or "{}")})
                for n, (name, arguments) in enumerate(given)
            ]
        except (ValueError, TypeError):
            return replace(reply, malformed="its arguments are no JSON object")
        return replace(reply, calls=tuple(calls))


def _structure(request: Request) -> dict[str, Any]:
    body: dict[str, Any] = {"tools": request.tools} if request.tools else {}
    if request.must_call:
        body["tool_choice"] = "required"
    if request.schema is not None:
        form = {"name": "reply", "schema": request.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": form}
    return body


def _instruction(request: Request) -> str:
    """The protocol has neither choices nor a prefix, so both are asked for in words."""
    if choices := request.choices:
        how_many = "one" if choices.count == 1 else f"{choices.count}, a line each,"
        listed = "\n".join(choices.texts)
        return f"\n\nReply with exactly {how_many} of these, and nothing else:\n{listed}"
    return f"\n\nBegin your reply with: {request.prefix.strip()}" if request.prefix else ""


def _picked(text: str, choices: Choices) -> tuple[int, ...]:
    """Empty unless the whole reply is choices. One that is merely quoted does not count."""

    def bare(words: str) -> str:
        return words.strip(_ORNAMENTS).casefold()

    index_of = {bare(choice): index for index, choice in enumerate(choices.texts)}
    lines = re.split("\n+", text.strip()) if choices.count > 1 else [text]
    named = list(map(bare, lines))
    if len(named) == len(set(named)) == choices.count and all(name in index_of for name in named):
        return tuple(index_of[name] for name in named)
    return ()
