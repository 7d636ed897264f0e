"""A model's chat template, and what it does with thoughts and tool calls.

The template is the one source of truth for how a turn is written. Its traits are measured by
giving it short made-up chats, called probes, and looking at what it writes.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from jaxagents.text.forms import FORMS, KNOWN_TAGS
from jaxagents.text.forms.form import PROBE_KEY, PROBE_NAME, PROBE_VALUE, Form
from jaxagents.text.forms.hermes import HERMES, write_call
from jaxagents.text.thoughts import THINK, THOUGHT_FIELDS, ThoughtTags
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.types.errors import UserError

PROBE_ID = "zq3456789"
_QUESTION, _WORD, _REMARK = "zqquestion", "zqword", "zqremark"
_USER = {"role": "user", "content": _QUESTION}
_PARAMETERS = {"type": "object", "properties": {PROBE_KEY: {"type": "string", "description": "?"}}}
_TOOL = {"name": PROBE_NAME, "description": "?", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _TOOL}]


def probe_call(name: str = PROBE_NAME, call_id: str = PROBE_ID) -> dict[str, Any]:
    """Returns the tool call that `CallStyle.example` shows, as a message holds it."""
    function = {"name": name, "arguments": {PROBE_KEY: PROBE_VALUE}}
    return {"id": call_id, "type": "function", "function": function}


def _calling(call_id: str = PROBE_ID) -> dict[str, Any]:
    return {"role": "assistant", "content": "", "tool_calls": [probe_call(call_id=call_id)]}


_RESULT = {"role": "tool", "tool_call_id": PROBE_ID, "content": _WORD}


class CallStyle(NamedTuple):
    """Says how a template writes tool calls. What it does not write, we write as plain text."""

    form: Form
    example: str
    """This is the text of `probe_call()`."""
    writes_tools: bool
    writes_calls: bool
    writes_results: bool

    @property
    def writes_ids(self) -> bool:
        """Says whether a call's id is part of its text, as it is for Mistral."""
        return PROBE_ID in self.example


class ChatTemplate:
    """Renders messages as one model's text. With no source, it joins their contents."""

    def __init__(self, vocabulary: Vocabulary, source: str) -> None:
        self.vocabulary, self.source = vocabulary, source

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        arguments: Mapping[str, Any],
        opens_reply: bool = True,
    ) -> str:
        """Returns the text of a chat. `arguments` are the template's own, such as `tools`."""
        if not self.source:
            return "".join(message["content"] for message in messages)
        # `apply_chat_template` would copy every message twice, at each turn of a long chat.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        given = {"tools": None, "documents": None, **self.vocabulary.special_tokens, **arguments}
        try:
            compiled = _compile_jinja_template(self.source)
            return compiled.render(messages=messages, add_generation_prompt=opens_reply, **given)
        except (TemplateError, TypeError) as error:
            raise UserError(f"The model's chat template refused a prompt: {error}") from error

    def _probe(self, *messages: Mapping[str, Any], **arguments: Any) -> str:
        """Returns the text of a made-up chat, or nothing if the template refuses it."""
        try:
            return self.render(messages, arguments, opens_reply=False)
        except UserError:
            return ""

    def _after_question(self, *messages: Mapping[str, Any]) -> str:
        return self._probe(_USER, *messages, tools=_TOOLS).rpartition(_QUESTION)[2]

    def until_end_of_turn(self, text: str) -> tuple[str, int]:
        """Returns the text of an assistant's turn without its ending, and the id that stops it."""
        if found := re.search(self.vocabulary.stop_pattern, text):
            return text[: found.start()], self.vocabulary.controls[found[0]]
        return text.removesuffix(self._turn_ending), self.vocabulary.stop_ids[0]

    @cached_property
    def _turn_ending(self) -> str:
        return self._probe(_USER, {"role": "assistant", "content": _WORD}).partition(_WORD)[2]

    @cached_property
    def writes_system(self) -> bool:
        """Says whether a system message reaches the prompt."""
        return _WORD in self._probe({"role": "system", "content": _WORD}, _USER)

    @cached_property
    def tags(self) -> ThoughtTags:
        """Returns the tags of a thought that the template names, or else that are tokens."""
        named = [tags for tags in KNOWN_TAGS if (tags.answer or tags.close) in self.source]
        tokens = [tags for tags in KNOWN_TAGS if tags.close in self.vocabulary.controls]
        return [*named, *tokens, THINK][0]

    @cached_property
    def thought_field(self) -> str:
        """Returns the field of a message that the template takes a thought from, if it has one."""
        for field in THOUGHT_FIELDS:
            # Some templates show a thought only before a call, and some only in the last turn.
            turns = (_calling(), {"role": "assistant", "content": "?"})
            if any(_WORD in self._after_question({**turn, field: _WORD}) for turn in turns):
                return field
        return ""

    @cached_property
    def knows_thoughts(self) -> bool:
        """Says whether the template is that of a model which thinks."""
        return self.tags.open in self.source or self.tags.close in self.source

    @cached_property
    def calls(self) -> CallStyle:
        """Returns how the template writes tool calls."""
        turn = self._after_question(_calling())
        writes_tools = PROBE_NAME in self._probe(_USER, tools=_TOOLS)
        writes_results = _WORD in self._after_question(_calling(), _RESULT)
        before, name, after = turn.partition(PROBE_NAME)
        written = before + name + self.until_end_of_turn(after)[0]
        for form in FORMS:
            with suppress(ValueError):
                text, calls = form.read(written, {PROBE_NAME: _PARAMETERS})
                if calls and re.search(form.probe_pattern, written):
                    # In channels, what ends a thought also ends the question before this call.
                    example = written[len(text) :].strip().removeprefix(self.tags.close)
                    return CallStyle(form, example, writes_tools, True, writes_results)
        example = write_call(**probe_call()["function"])
        if name:  # Its own account of the tools would ask for a form that we cannot read.
            return CallStyle(HERMES, example, False, False, False)
        return CallStyle(HERMES, example, writes_tools, False, writes_results)

    @cached_property
    def repeats_calls(self) -> bool:
        """Says whether the text of a tool's result names the call that it answers."""
        return self._after_question(_calling(), _RESULT).count(PROBE_NAME) > 1

    @cached_property
    def drops_later_calls(self) -> bool:
        """Says whether the template silently writes only the first of a turn's calls."""
        turn = self._after_question(_calling() | {"tool_calls": [probe_call(), probe_call(_WORD)]})
        return PROBE_NAME in turn and _WORD not in turn

    @cached_property
    def misplaces_text_beside_calls(self) -> bool:
        """Says whether a turn's text would follow the results of its calls, and end the turn."""
        turn = self._after_question(_calling() | {"content": _REMARK}, _RESULT)
        return _REMARK in turn.partition(_WORD)[2]

    @cached_property
    def refuses_text_beside_thought_and_calls(self) -> bool:
        """Says whether a turn with calls may have a thought or text, but not both."""
        return not self._after_question(_calling() | {"content": "?", self.thought_field: "?"})

    @cached_property
    def needs_short_ids(self) -> bool:
        """Says whether the template refuses a call's id unless it has nine letters or digits."""
        return self.calls.writes_calls and not self._after_question(_calling("call_1"))
