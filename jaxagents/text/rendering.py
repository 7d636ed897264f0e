"""Messages to ids through a chat template, at a cost that follows what is new in them.

The template is rendered on text in which earlier replies and control-token look-alikes are swapped
for placeholders. Every control token in the result is therefore the template's own.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, dropwhile, takewhile
from typing import Any, NamedTuple

from jinja2 import TemplateError

from jaxagents.text.prompts import Fields, Message, Trimmable
from jaxagents.text.tool_calls import MARKERS
from jaxagents.text.vocabulary import END_THINK, THINK, Vocabulary
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Reply

_OPEN, _CLOSE = "\ue000", "\ue001"  # Private-use characters.


class _OwnIds(tuple[int, ...]):
    """Of a reply in its own turn, where the marks of a tool call are the model's to write."""


class _Span(NamedTuple):
    """Rendered text that ends in a control token or a reply, so nothing later changes its ids."""

    text: str
    ids_so_far: int


class Rendering(NamedTuple):
    ids: tuple[int, ...]
    thinks: bool
    """Whether it ends inside a thought."""
    spans: list[_Span]


@dataclass(eq=False)
class _Turn:
    shown: dict[str, Any]
    """The message as the template gets it."""
    latest: Rendering | None = None
    """A prompt that ended in this message. A longer conversation probably starts as it did."""


class Renderer:
    """Renders the prompts of one tree, whose branches and turns repeat each other."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._unsafe, self._markup = _patterns(vocabulary.control_pattern)
        self._held: list[str | tuple[int, ...]] = []
        self._turns: dict[tuple[Message, int], _Turn] = {}
        self._renderings: dict[tuple, Rendering] = {}

    def render(
        self, messages: Sequence[Message], cap: int, prefix: str, template: Mapping[str, Any] | None
    ) -> Rendering:
        """Each trimmable part keeps at most `cap` tokens."""
        turns = [self._turns.get((one, cap)) or self._new_turn(one, cap) for one in messages]
        key = (*turns, prefix, repr(template))  # A template's arguments need not hash.
        if (rendering := self._renderings.get(key)) is None:
            text = self._apply_template(turns, template)
            opened = (THINK if text.rstrip().endswith(THINK) else "") + prefix
            thinks = opened.rfind(THINK) > opened.rfind(END_THINK)
            earlier = next((turn.latest for turn in reversed(turns) if turn.latest), None)
            text += self._opening(prefix)
            rendering = self._to_ids(text, thinks, earlier or Rendering((), False, []))
            self._renderings[key] = turns[-1].latest = rendering
        return rendering

    def _new_turn(self, message: Message, cap: int) -> _Turn:
        speaker, parts = message
        # Text is joined before it is escaped, as a marker may be split over two parts.
        done, text, fields, spelt = "", "", {}, False
        for part in parts:
            if isinstance(part, Fields):
                fields = self._escaped_within(part.read())
            elif isinstance(part, Reply):
                spelt |= part.spells_calls(self._vocabulary.name)
                done += self._escaped(text) + self._reply(part, own_turn=speaker == "assistant")
                text = ""
            elif isinstance(part, Trimmable):
                text += self._vocabulary.shortened(part.text, part.at_most(cap))
            else:
                text += part
        if spelt:
            fields.pop("tool_calls", None)
        content = done + self._escaped(text)
        turn = _Turn({"role": self._escaped(speaker), "content": content, **fields})
        return self._turns.setdefault((message, cap), turn)

    def _hold(self, piece: str | tuple[int, ...]) -> str:
        self._held.append(piece)
        return f"{_OPEN}{len(self._held) - 1}{_CLOSE}"

    def _escaped(self, text: str) -> str:
        return self._unsafe.sub(lambda found: self._hold(found[0]), text)

    def _escaped_within(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped_within(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._escaped_within, value))
        return self._escaped(value) if isinstance(value, str) else value

    def _opening(self, prefix: str) -> str:
        """A reply's prefix. It may open or close a thought, and do nothing else."""
        return self._unsafe.sub(
            lambda mark: mark[0] if mark[0] in (THINK, END_THINK) else self._hold(mark[0]), prefix
        )

    def _reply(self, reply: Reply, own_turn: bool) -> str:
        if reply.tokenizer != self._vocabulary.name:  # Its ids would mean other text here.
            reply = Reply(reply.text, prefix=reply.prefix)
        start, end = reply.spoken
        spoken = reply.ids[start:end]
        if not own_turn:
            if start:  # The blank lines after a thought belong to it.
                spoken = tuple(dropwhile(lambda token: self._text_of(token).isspace(), spoken))
            return self._hold(spoken if reply.ids else reply.text)
        opening, closing = (self._vocabulary.controls.get(mark) for mark in (THINK, END_THINK))
        if not start or closing is None:
            whole = _OwnIds(reply.ids[:end]) if reply.ids else reply.text
            return self._opening(reply.prefix) + self._hold(whole)
        # The marks stay in view, so that a template that drops earlier thinking can.
        thought = tuple(token for token in reply.ids[:start] if token not in (opening, closing))
        prefix = self._opening(reply.prefix.removeprefix(THINK))
        return f"{THINK}{prefix}{self._strippable(thought)}{END_THINK}{self._strippable(spoken)}"

    def _strippable(self, ids: tuple[int, ...]) -> str:
        """Holds all but the line breaks at each end, which a template strips or writes anew."""

        def edge(tokens: Iterable[int], side: int) -> int:
            def is_break(text: str) -> bool:
                return text.isspace() or (text[side:][:1] == "\n" and "\ufffd" not in text)

            return len(list(takewhile(is_break, map(self._text_of, tokens))))

        first = edge(ids, 0)
        last = len(ids) - edge(reversed(ids[first:]), -1)
        head, tail = (self._vocabulary.decode(some) for some in (ids[:first], ids[last:]))
        middle = self._hold(_OwnIds(ids[first:last])) if first < last else ""
        return self._escaped(head) + middle + self._escaped(tail)

    def _text_of(self, token: int) -> str:
        return self._vocabulary.decode([token])

    def _apply_template(self, turns: list[_Turn], template: Mapping[str, Any] | None) -> str:
        if template is None:
            return "".join(turn.shown["content"] for turn in turns)
        # `apply_chat_template` would copy every message twice, at each turn of a long chat.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        tokenizer = self._vocabulary.tokenizer
        given = {"tools": None, "documents": None, **self._vocabulary.special_tokens, **template}
        given["tools"] = self._escaped_within(given["tools"])
        if not (tokenizer.chat_template or "chat_template" in given):
            raise UserError("The model has no chat template. Set role.chat=False for raw prompts.")
        try:
            source = tokenizer.get_chat_template(given.pop("chat_template", None), given["tools"])
            return _compile_jinja_template(source).render(
                messages=[turn.shown for turn in turns], add_generation_prompt=True, **given
            )
        except (TemplateError, TypeError) as error:
            raise UserError(f"The model's chat template refused a prompt: {error}") from error

    def _to_ids(self, text: str, thinks: bool, earlier: Rendering) -> Rendering:
        """Takes from `earlier` as much as `text` repeats. A template may rewrite any past turn."""
        start = kept = 0
        for said, _ in earlier.spans:
            if not text.startswith(said, start):
                break
            start, kept = start + len(said), kept + 1
        spans = earlier.spans[:kept]
        known = spans[-1].ids_so_far if spans else 0
        encode, ids = self._vocabulary.encode, list[int]()
        run, read = "", start  # Adjacent text is encoded together, as the tokenizer itself would.
        for mark in self._markup.finditer(text, start):
            piece = None if mark[1] else self._held[int(mark[2])]
            run, read = run + text[read : mark.start()], mark.end()
            if isinstance(piece, str):
                run += piece
                continue
            ids += encode(run)
            ids += [self._vocabulary.controls[mark[1]]] if piece is None else self._quoted(piece)
            spans.append(_Span(text[start:read], known + len(ids)))
            run, start = "", read
        ids += encode(run + text[read:])
        return Rendering(earlier.ids[:known] + tuple(ids), thinks, spans)

    def _quoted(self, ids: tuple[int, ...]) -> Sequence[int]:
        """A control token that the model drew mid-reply must not open a turn either."""
        vocabulary = self._vocabulary
        if vocabulary.control_ids.isdisjoint(ids):
            return ids
        marks = set(map(vocabulary.controls.get, MARKERS if isinstance(ids, _OwnIds) else ()))
        spelt = (
            vocabulary.encode(vocabulary.decode([one]))
            if one in vocabulary.control_ids and one not in marks
            else [one]
            for one in ids
        )
        return list(chain.from_iterable(spelt))


@cache
def _patterns(controls: str) -> tuple[re.Pattern, re.Pattern]:
    """What is escaped in a message, and what is not plain text in a rendered prompt."""
    return re.compile(f"{controls}|{_OPEN}"), re.compile(f"({controls})|{_OPEN}(\\d+){_CLOSE}")
