"""Roles that run on an OpenAI-compatible server. They are never trained."""

import asyncio
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import httpx

from jaxagents.errors import UserError
from jaxagents.rollout.setting import Role
from jaxagents.rollout.vocabulary import split_thought
from jaxagents.threads import borrowed_worker
from jaxagents.tree import Reply
from jaxagents.web import ServerUnreachable, Service

_AT_ONCE = 64
_ORNAMENTS = " \t\n.!*`'\""


def service_of(role: Role, seconds: float) -> Service:
    """It checks the role's settings, and sends nothing."""
    if not role.url or not role.model:
        raise UserError("A role with weights=endpoint needs a `url` and a `model`.")
    key = os.environ.get(role.key_variable, "").strip()
    if role.key_variable and not key:
        raise UserError(f"The environment variable {role.key_variable} holds no API key.")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    service = Service("The endpoint", role.url, deadline=seconds, timeout=seconds, headers=headers)
    path = service.url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    service.url = service.url.copy_with(path=f"{path}/chat/completions")
    return service


class _Queue:
    """A call's deadline starts at its turn. If the server is gone, those waiting give up too."""

    def __init__(self) -> None:
        self._places = asyncio.Semaphore(_AT_ONCE)
        self._gone: ServerUnreachable | None = None

    async def post(self, service: Service, request: dict) -> Any:
        before = self._gone
        async with self._places, borrowed_worker(service.url) as worker:
            if self._gone is not before:
                raise ServerUnreachable(str(self._gone))
            try:
                return await worker.run(service.post, request)
            except ServerUnreachable as error:
                self._gone = error
                raise


@cache
def _queue(url: httpx.URL) -> _Queue:
    return _Queue()


@dataclass(frozen=True)
class RemoteQuestion:
    """The protocol has neither choices nor a prefix, so both are asked for in words."""

    role: Role
    messages: Sequence[dict[str, str]]
    max_tokens: int
    stop: tuple[str, ...]
    prefix: str
    choices: Sequence[str]
    pick: int
    seconds: float

    async def ask(self, seed: int) -> Reply:
        """A failure is an OSError."""
        service = service_of(self.role, self.seconds)
        *earlier, last = self.messages
        request = {
            "model": self.role.model,
            "messages": [*earlier, {**last, "content": last["content"] + self._instruction()}],
            "max_tokens": self.max_tokens,
            "temperature": self.role.temperature,
            "seed": seed % 2**31,
        }
        body = await _queue(service.url).post(service, request)
        try:
            choice = body["choices"][0]
            message, cut = choice["message"], choice.get("finish_reason") == "length"
            thinking, text = split_thought(message["content"] or "", thinks=False)
            thinking = thinking or message.get("reasoning_content") or message.get("reasoning")
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise service.other_shape(error, body) from error
        text = text.strip().removeprefix(self.prefix.strip())
        for mark in self.stop:  # Applied here, as a server would also stop inside the prefix.
            text, stopped, _ = text.lstrip().partition(mark)
            cut &= not stopped
        picked = () if cut else self._picked(text)
        text = ", ".join(self.choices[index] for index in picked) or text.strip()
        return Reply(text, str(thinking or "").strip(), cut, picked, prefix=self.prefix)

    def _instruction(self) -> str:
        if self.choices:
            how_many = "one" if self.pick == 1 else f"{self.pick}, a line each,"
            listed = "\n".join(self.choices)
            return f"\n\nReply with exactly {how_many} of these, and nothing else:\n{listed}"
        return f"\n\nBegin your reply with: {self.prefix.strip()}" if self.prefix else ""

    def _picked(self, text: str) -> tuple[int, ...]:
        """Empty unless the whole reply is choices. One that is merely quoted does not count."""

        def bare(words: str) -> str:
            return words.strip(_ORNAMENTS).casefold()

        index_of = {bare(choice): index for index, choice in enumerate(self.choices)}
        named = [
            bare(line) for line in (re.split("\n+", text.strip()) if self.pick > 1 else [text])
        ]
        if len(named) == len(set(named)) == self.pick and all(name in index_of for name in named):
            return tuple(index_of[name] for name in named)
        return ()
