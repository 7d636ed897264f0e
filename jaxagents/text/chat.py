"""Fits messages into a prompt of limited length."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxagents.text.prompts import Fields, Message, Part, Trimmable
from jaxagents.text.rendering import Renderer
from jaxagents.text.tool_prompts import spelt_out, takes
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.types.errors import ActionError

_OTHERS_CONTROLS = r"<[|\uff5c]|<(?:start|end)_of_turn>|</?(?:s|think)>|\[/?INST\]"


class PromptOverflow(ActionError):
    """A prompt is too long even without its trimmable text."""

    def __init__(self, message: str, limit: int) -> None:
        super().__init__(message)
        self.limit = limit


class Prompt(NamedTuple):
    ids: tuple[int, ...]
    trimmed: bool
    thinks: bool
    """Whether it ends inside a thought."""
    messages: Sequence[Message]
    cap: int
    """The tokens that each trimmable part kept at most."""


class Chat:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._any_control = re.compile(f"{vocabulary.control_pattern}|{_OTHERS_CONTROLS}")

    def prompt(
        self,
        messages: Sequence[Message],
        limit: int,
        prefix: str = "",
        template: Mapping[str, Any] | None = None,
        renderer: Renderer | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> Prompt:
        """At most `limit` ids. `template` is the template's arguments, or None for raw text.

        Prompts that share a `renderer` share the work on what they have in common.
        """
        renderer = renderer or Renderer(self.vocabulary)
        given = messages
        if tools or any(
            who == "tool" or (parts and type(parts[-1]) is Fields) for who, parts in given
        ):
            source = (
                "" if template is None else template.get("chat_template", self.vocabulary.template)
            )
            messages = spelt_out(given, tools, takes(source), self.vocabulary.name)
            if template is not None and tools and takes(source).tools:
                template = {**template, "tools": tools}
        ids, thinks, _ = renderer.render(messages, limit + 1, prefix, template)
        if len(ids) <= limit:
            return Prompt(ids, False, thinks, given, limit + 1)
        lengths = [
            min(len(self.vocabulary.encode(part.text)), part.at_most(limit + 1))
            for _, parts in messages
            for part in parts
            if isinstance(part, Trimmable)
        ]
        cap = max(lengths, default=0)
        while (excess := len(ids) - limit) > 0:
            if cap == 0:
                message = f"A prompt has {len(ids)} tokens, and the limit is {limit}."
                raise PromptOverflow(message, limit)
            while excess > 0 and cap > 0:
                excess -= sum(length >= cap for length in lengths)
                cap -= 1
            ids, thinks, _ = renderer.render(messages, cap, prefix, template)
        return Prompt(ids, True, thinks, given, cap)

    def as_text(self, prompt: Prompt) -> list[dict[str, Any]]:
        """A prompt as chat messages, for a server that applies a template of its own."""

        def text(part: Part) -> str:
            if isinstance(part, Trimmable):
                return self.vocabulary.shortened(part.text, part.at_most(prompt.cap))
            return str(part)

        def defused(found: re.Match) -> str:
            # A server would read a control token here. A zero-width space keeps it text.
            return f"{found[0][0]}\u200b{found[0][1:]}"

        def message(who: str, parts: Sequence[Part]) -> dict[str, Any]:
            fields: dict[str, Any] = {}
            if parts and isinstance(parts[-1], Fields):
                plain = json.dumps(parts[-1].read(), ensure_ascii=False)
                fields = json.loads(self._any_control.sub(defused, plain))
            for function in (call["function"] for call in fields.get("tool_calls", ())):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            content = self._any_control.sub(defused, "".join(map(text, parts)))
            return {"role": who, "content": content, **fields}

        return [message(*one) for one in prompt.messages]
