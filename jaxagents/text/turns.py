"""Writes one message as a chat template takes it, with its thought and its tool calls."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import dropwhile, takewhile
from typing import Any

from jaxagents.text.forms.form import PROBE_NAME
from jaxagents.text.forms.hermes import write_call
from jaxagents.text.placeholders import PLACEHOLDER, Placeholders
from jaxagents.text.prompts import (
    Fields,
    Marked,
    Message,
    Part,
    Trimmable,
    is_short_id,
    short_id,
    tool_call,
)
from jaxagents.text.template import ChatTemplate, probe_call
from jaxagents.text.thoughts import THINK
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Reply


class TurnWriter:
    """Prepares messages for one template, and keeps the sampled ids of the replies in them.

    A template that has no field for a thought drops a message's `reasoning_content`. With
    `inlines_thoughts` it goes into the content instead, where a sampled reply would have it.
    """

    def __init__(
        self, template: ChatTemplate, placeholders: Placeholders, inlines_thoughts: bool = False
    ) -> None:
        self._template, self._vocabulary = template, template.vocabulary
        self._placeholders, self._inlines_thoughts = placeholders, inlines_thoughts
        self._tags = template.tags
        self._tag_texts = self._tags.open, self._tags.close, self._tags.answer
        # Each of these tags is several tokens, which are marks only when they stand together.
        self._long_tags = [
            tag
            for tag in self._tag_texts
            if self._vocabulary.begins_with_control(tag) and tag not in self._vocabulary.controls
        ]
        self._uses_stand_ins = False

    @cached_property
    def _marks(self) -> tuple[str, ...]:
        """Returns the control tokens that a model may write within its own turn."""
        return *self._tag_texts, *self._template.calls.form.marks

    def write(self, message: Message, cap: int, opening: str = "") -> dict[str, Any]:
        """Returns a message for the template. Each trimmable part keeps at most `cap` tokens.

        `opening` is escaped text that the content begins with.
        """
        speaker, parts = message
        fields = parts[-1].read() if parts and isinstance(parts[-1], Fields) else {}
        if "tool_call_id" in fields:
            fields["tool_call_id"] = self._call_id(fields["tool_call_id"])
        calls, thought = fields.pop("tool_calls", []), fields.pop("reasoning_content", "")
        turn = self._placeholders.escaped_within({"role": speaker, **fields})
        if speaker != "assistant":
            return turn | {"content": self._content(parts, cap, own_turn=False)}
        sampled = self._sampled_with(parts, calls)
        content = opening + self._content(parts, cap, own_turn=True, sampled=sampled)
        texts = self._with_thought(content, self._placeholders.escaped(thought), parts)
        turn |= {field: self._without_long_tags(text) for field, text in texts.items()}
        if sampled and not self._template.calls.writes_calls:
            return turn  # The calls are in its content, as they were sampled.
        return self._with_calls(turn, calls, sampled) if calls else turn

    def prefix(self, text: str) -> str:
        """Escapes a reply's prefix, which may open or close a thought and do nothing else."""
        return self._placeholders.escaped(text, self._tag_texts)

    def without_stand_ins(self, text: str) -> str:
        """Returns rendered text in which each stand-in for sampled calls has become those calls."""
        return self._stand_in.sub(r"\1", text) if self._uses_stand_ins else text

    @cached_property
    def _stand_in(self) -> re.Pattern:
        example = re.escape(self._template.calls.example)
        return re.compile(example.replace(PROBE_NAME, f"({PLACEHOLDER})"))

    def _content(
        self, parts: Sequence[Part], cap: int, own_turn: bool, sampled: Reply | None = None
    ) -> str:
        # Text is joined before it is escaped, as a control token may be split over two parts.
        content, text = "", ""
        for part in parts:
            if isinstance(part, Trimmable):
                text += self._vocabulary.shortened(part.text, part.at_most(cap))
                continue
            if isinstance(part, Marked):
                piece = self._placeholders.escaped(part.text, self._marks)
            elif isinstance(part, Reply):
                piece = self._own(part, part is sampled) if own_turn else self._quoted(part)
            else:
                text += str(part)
                continue
            content += self._placeholders.escaped(text) + piece
            text = ""
        return content + self._placeholders.escaped(text)

    def _with_thought(self, content: str, thought: str, parts: Sequence[Part]) -> dict[str, str]:
        """Returns the content and the thought, each where the template looks for it."""
        tags = self._tags
        content = content.removeprefix(tags.answer)
        inline, rest = tags.split(content)
        if inline is None and any(isinstance(part, Marked) for part in parts):
            # A file or a client may use the usual tags for a model that has others.
            inline, rest = THINK.split(content)
            if inline is None and tags.close in content and self._template.thought_field:
                inline, rest = tags.split(content, opened=True)  # The prompt had opened it.
            if inline is not None:
                content = tags.around(inline.strip("\n")) + rest.lstrip("\n")
        if inline is None and not thought:
            return {"content": content}
        if field := self._template.thought_field:
            thought = thought if inline is None else inline.strip("\n")
            return {"content": rest.lstrip("\n"), field: thought}
        if inline is None and self._inlines_thoughts:
            return {"content": tags.around(thought) + content}
        return {"content": content}

    def _without_long_tags(self, text: str) -> str:
        """Escapes the tags that are left once the thought has its field, as they open messages."""
        for tag in self._long_tags:
            if tag in text and self._template.thought_field:
                text = text.replace(tag, self._placeholders.for_text(tag))
        return text

    def _with_calls(
        self, turn: dict[str, Any], calls: list[dict[str, Any]], sampled: Reply | None
    ) -> dict[str, Any]:
        template = self._template
        if calls[1:] and template.drops_later_calls:
            raise UserError(
                "The model's chat template writes one tool call in a turn, and a message has "
                f"{len(calls)}. Give each call a message of its own, followed by its result."
            )
        if template.misplaces_text_beside_calls or (
            turn.get(template.thought_field) and template.refuses_text_beside_thought_and_calls
        ):
            turn["content"] = ""
        if self._tags.split(turn["content"])[1].isspace():
            turn["content"] = turn["content"].rstrip()  # The gap before a call is the template's.
        if sampled:
            # The template must see that the turn has calls, or it may count turns wrongly. It gets
            # a stand-in whose name is the sampled ids, and `without_stand_ins` removes the rest.
            ids = sampled.ids[self._calls_start(sampled) : sampled.spoken[1]]
            self._uses_stand_ins = True
            return turn | {"tool_calls": [probe_call(self._strippable(ids).strip())]}
        for number, call in enumerate(calls):
            if template.needs_short_ids:
                call["id"] = self._call_id(call.get("id") or json.dumps([number, call]))
        calls = self._placeholders.escaped_within(calls)
        if template.calls.writes_calls:
            return turn | {"tool_calls": calls}
        lines = [turn["content"], *(write_call(**call["function"]) for call in calls)]
        return turn | {"content": "\n".join(filter(None, lines))}

    def _call_id(self, given: str) -> str:
        needs_another = self._template.needs_short_ids and not is_short_id(given)
        return short_id(given) if needs_another else given

    def _has_ids(self, reply: Reply) -> bool:
        """Says whether a reply's ids mean the same text to this model."""
        return bool(reply.ids) and reply.tokenizer == self._vocabulary.name

    def _sampled_with(self, parts: Sequence[Part], calls: Sequence[Mapping]) -> Reply | None:
        """Returns the reply whose sampled ids can stand for these calls, if there is one."""
        replies = [part for part in parts if isinstance(part, Reply) and part.calls]
        if len(replies) != 1 or not self._has_ids(reply := replies[0]):
            return None
        functions = [tool_call(call)["function"] for call in reply.calls]
        if functions != [call["function"] for call in calls] or self._template.repeats_calls:
            return None
        if self._template.calls.writes_ids:  # Each result must find its call's id in the text.
            text = self._vocabulary.decode(reply.ids)
            return reply if all(call.get("id", "?") in text for call in calls) else None
        return reply

    def _calls_start(self, reply: Reply) -> int:
        """Returns the index of the mark that opens a reply's calls, or of its first spoken id."""
        start, end = reply.spoken
        mark = self._vocabulary.controls.get(self._template.calls.form.marks[0])
        return reply.ids.index(mark, start) if mark in reply.ids[start:end] else start

    def _quoted(self, reply: Reply) -> str:
        """Returns a reply as another speaker quotes it: without its thought."""
        if not self._has_ids(reply):
            return self._placeholders.for_text(reply.text)
        start, end = reply.spoken
        spoken = reply.ids[start:end]
        if start:  # The blank lines after a thought belong to it.
            spoken = tuple(dropwhile(lambda token: self._text_of(token).isspace(), spoken))
        return self._placeholders.for_ids(spoken)

    def _own(self, reply: Reply, keeps_calls: bool) -> str:
        """Returns a reply in its own turn, with the tags of its thought in the template's view."""
        tags, prefix = self._tags, self.prefix(reply.prefix)
        start, end = reply.spoken
        if not self._has_ids(reply) or (reply.calls and not keeps_calls):
            return self._as_text(reply)
        calls_follow = keeps_calls and self._template.calls.writes_calls
        end = self._calls_start(reply) if calls_follow else end
        if start and self._long_tags:
            thinking = prefix.removeprefix(tags.open) + self._placeholders.escaped(reply.thinking)
            return tags.around(thinking) + self._strippable(reply.ids[start:end])
        opening, closing = map(self._vocabulary.controls.get, (tags.open, tags.close))
        thought = tuple(token for token in reply.ids[:start] if token not in (opening, closing))
        if start and tags.close in self._vocabulary.decode(thought):  # The tags are plain text.
            start = 0
        if start:
            prefix = tags.open + prefix.removeprefix(tags.open)
            content = prefix + self._strippable(thought) + tags.close
            content += self._strippable(reply.ids[start:end])
        elif calls_follow or reply.thinking:
            content = prefix + self._with_plain_thought(reply.ids[:end])
        else:
            content = prefix + self._placeholders.for_ids(reply.ids[:end], self._marks)
        return content.rstrip() if calls_follow else content

    def _with_plain_thought(self, ids: tuple[int, ...]) -> str:
        """Returns ids whose tags are not tokens. A template that looks for the tags gets text."""
        text = self._vocabulary.decode(ids)
        if not (self._template.knows_thoughts and self._tags.close in text):
            return self._strippable(ids)
        opening = "" if self._tags.open in text else self._tags.open
        return opening + self._placeholders.escaped(text, self._marks)

    def _as_text(self, reply: Reply) -> str:
        text = self._placeholders.escaped(reply.text)
        thought = self._placeholders.escaped(reply.thinking)
        if thought and (self._has_ids(reply) or self._template.thought_field):
            return self._tags.around(thought) + text
        return self.prefix(reply.prefix) + text

    def _strippable(self, ids: tuple[int, ...]) -> str:
        """Holds all but the line breaks at each end, which a template strips or writes anew."""

        def edge(tokens: Iterable[int], side: int) -> int:
            def is_break(text: str) -> bool:
                return text.isspace() or (text[side:][:1] == "\n" and "\ufffd" not in text)

            return len(list(takewhile(is_break, map(self._text_of, tokens))))

        first = edge(ids, 0)
        last = len(ids) - edge(reversed(ids[first:]), -1)
        head, tail = (self._vocabulary.decode(some) for some in (ids[:first], ids[last:]))
        middle = self._placeholders.for_ids(ids[first:last], self._marks) if first < last else ""
        return self._placeholders.escaped(head) + middle + self._placeholders.escaped(tail)

    def _text_of(self, token: int) -> str:
        return self._vocabulary.decode([token])
