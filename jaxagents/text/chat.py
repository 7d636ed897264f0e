"""Fits messages into a prompt of limited length."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from jaxagents.text.prompts import Fields, Message, Part, Trimmable
from jaxagents.text.rendering import Framing, Renderer
from jaxagents.text.template import ChatTemplate
from jaxagents.text.thoughts import Thought
from jaxagents.text.tool_prompts import with_results_as_text, with_tools_as_text
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.types.errors import ActionError, UserError

_OTHERS_CONTROLS = r"<[|\uff5c]|<(?:start|end)_of_turn>|</?(?:s|think)>|\[/?INST\]"


class PromptOverflow(ActionError):
    """A prompt is too long even without its trimmable text."""

    def __init__(self, message: str, limit: int, length: int) -> None:
        super().__init__(message)
        self.limit, self.length = limit, length


class Prompt(NamedTuple):
    """Holds a prompt's ids, and what they were made from."""

    ids: tuple[int, ...]
    trimmed: bool
    thought: Thought
    messages: Sequence[Message]
    cap: int
    """Each trimmable part kept at most this many tokens."""
    framing: Framing


class Chat:
    """Makes one model's prompts, through its chat template."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._template_of = cache(partial(ChatTemplate, vocabulary))
        self._any_control = re.compile(f"{vocabulary.control_pattern}|{_OTHERS_CONTROLS}")

    def template(self, arguments: Mapping[str, Any] | None, tools: bool = False) -> ChatTemplate:
        """Returns the template that a role's `template_args` ask for. None asks for raw text.

        Some models have a second template for chats with tools.
        """
        if arguments is None:
            return self._template_of("")
        tokenizer, named = self.vocabulary.tokenizer, arguments.get("chat_template")
        if not (tokenizer.chat_template or named):
            raise UserError("The model has no chat template. Set role.chat=False for raw prompts.")
        return self._template_of(tokenizer.get_chat_template(named, [] if tools else None))

    def prompt(
        self,
        messages: Sequence[Message],
        limit: int,
        prefix: str = "",
        template: Mapping[str, Any] | None = None,
        renderer: Renderer | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        answers_at_once: bool = False,
    ) -> Prompt:
        """Returns a prompt of at most `limit` ids.

        `template` is the template's arguments, or None for raw text. Prompts that share a
        `renderer` share the work on what they have in common.
        """
        renderer = renderer or Renderer(self.vocabulary)
        chosen, arguments, shown = self.template(template, bool(tools)), template or {}, messages
        if any(speaker == "tool" for speaker, _ in messages) and not chosen.calls.writes_results:
            shown = with_results_as_text(shown)
        if tools and chosen.calls.writes_tools:
            arguments = {**arguments, "tools": tools}
        elif tools:
            shown = with_tools_as_text(shown, tools, chosen)
        framing = Framing(chosen, arguments, prefix, answers_at_once)
        (ids, _), thought = renderer.render(shown, limit + 1, framing)
        if len(ids) <= limit:
            return Prompt(ids, False, thought, messages, limit + 1, framing)
        lengths = [
            min(len(self.vocabulary.encode(part.text)), part.at_most(limit + 1))
            for _, parts in shown
            for part in parts
            if isinstance(part, Trimmable)
        ]
        cap = max(lengths, default=0)
        while (excess := len(ids) - limit) > 0:
            if cap == 0:
                message = f"A prompt has {len(ids)} tokens, and the limit is {limit}."
                raise PromptOverflow(message, limit, len(ids))
            while excess > 0 and cap > 0:
                excess -= sum(length >= cap for length in lengths)
                cap -= 1
            (ids, _), thought = renderer.render(shown, cap, framing)
        return Prompt(ids, True, thought, messages, cap, framing)

    def as_text(self, prompt: Prompt) -> list[dict[str, Any]]:
        """Returns a prompt as chat messages, for a server that applies a template of its own."""

        def text(part: Part) -> str:
            if isinstance(part, Trimmable):
                return self.vocabulary.shortened(part.text, part.at_most(prompt.cap))
            return str(part)

        def defused(control: re.Match) -> str:
            # A server would read a control token here. A zero-width space keeps it text.
            return f"{control[0][0]}\u200b{control[0][1:]}"

        def message(speaker: str, parts: Sequence[Part]) -> dict[str, Any]:
            fields: dict[str, Any] = {}
            if parts and isinstance(parts[-1], Fields):
                plain = json.dumps(parts[-1].read(), ensure_ascii=False)
                fields = json.loads(self._any_control.sub(defused, plain))
            for function in (call["function"] for call in fields.get("tool_calls", ())):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            content = self._any_control.sub(defused, "".join(map(text, parts)))
            return {"role": speaker, "content": content, **fields}

        return [message(speaker, parts) for speaker, parts in prompt.messages]
