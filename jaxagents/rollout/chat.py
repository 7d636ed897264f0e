"""Messages to prompt ids, through the model's own chat template.

The template is rendered on text in which earlier replies and control-token look-alikes are swapped
for placeholders. Every control token in the result is therefore the template's own.
"""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from jinja2 import TemplateError

from jaxagents.errors import ActionError, UserError
from jaxagents.rollout.prompts import Message, Part, Trimmable
from jaxagents.rollout.vocabulary import END_THINK, THINK, Vocabulary
from jaxagents.tree import Reply

_OPEN, _CLOSE = "\ue000", "\ue001"  # Private-use characters.
_REMEMBERED = 1024
_OTHERS_CONTROLS = r"<[|\uff5c]|<(?:start|end)_of_turn>|</?(?:s|think)>|\[/?INST\]"


class PromptOverflow(ActionError):
    """A prompt is too long even without its trimmable text."""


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
        controls = "|".join(map(re.escape, sorted(vocabulary.controls, key=len, reverse=True)))
        controls = controls or "(?!)"
        self._unsafe = re.compile(f"{controls}|{_OPEN}")
        self._any_control = re.compile(f"{controls}|{_OTHERS_CONTROLS}")
        self._markup = re.compile(f"({controls})|{_OPEN}(\\d+){_CLOSE}")
        # Every branch of a tree renders the calls before its fork again.
        self._encode = lru_cache(_REMEMBERED)(lambda text: tuple(vocabulary.encode(text)))
        self._token_starts = lru_cache(_REMEMBERED)(vocabulary.token_starts)
        self._templated: dict[str, str] = {}  # By repr, as a template's arguments need not hash.

    def prompt(
        self,
        messages: Sequence[Message],
        limit: int,
        prefix: str = "",
        template: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """At most `limit` ids. `template` is the template's arguments, or None for raw text."""
        lengths = [
            min(len(self._token_starts(part.text)), _cap_of(part, limit + 1))
            for _, parts in messages
            for part in parts
            if isinstance(part, Trimmable)
        ]
        cap = longest = max(lengths, default=0)
        while True:
            ids, text = self._render(messages, cap, prefix, template)
            excess = len(ids) - limit
            if excess <= 0:
                return Prompt(ids, cap < longest, text.rstrip().endswith(THINK), messages, cap)
            if cap == 0:
                raise PromptOverflow(f"A prompt has {len(ids)} tokens, and the limit is {limit}.")
            while excess > 0 and cap > 0:
                excess -= sum(length >= cap for length in lengths)
                cap -= 1

    def as_text(self, prompt: Prompt) -> list[dict[str, str]]:
        """A prompt as chat messages, for a server that applies a template of its own."""

        def text(part: Part) -> str:
            return self._shortened(part, prompt.cap) if isinstance(part, Trimmable) else str(part)

        def defused(found: re.Match) -> str:
            # A server would read a control token here. A zero-width space keeps it text.
            return f"{found[0][0]}\u200b{found[0][1:]}"

        return [
            {"role": who, "content": self._any_control.sub(defused, "".join(map(text, parts)))}
            for who, parts in prompt.messages
        ]

    def _render(
        self, messages: Sequence[Message], cap: int, prefix: str, template: Mapping[str, Any] | None
    ) -> tuple[tuple[int, ...], str]:
        held: list[str | tuple[int, ...]] = []

        def hold(piece: str | tuple[int, ...]) -> str:
            held.append(piece)
            return f"{_OPEN}{len(held) - 1}{_CLOSE}"

        def content(speaker: str, parts: Sequence[Part]) -> str:
            # Text is joined before it is escaped, as a marker may be split over two parts.
            done, text = "", ""
            for part in parts:
                if isinstance(part, Reply):
                    done += self._unsafe.sub(lambda found: hold(found[0]), text)
                    done += self._reply(part, hold, own_turn=speaker == "assistant")
                    text = ""
                else:
                    text += self._shortened(part, cap) if isinstance(part, Trimmable) else part
            return done + self._unsafe.sub(lambda found: hold(found[0]), text)

        turns = [{"role": who, "content": content(who, parts)} for who, parts in messages]
        text = self._apply_template(turns, template) + self._opening(prefix, hold)
        return self._to_ids(text, held), text

    def _opening(self, prefix: str, hold: Any) -> str:
        """A reply's prefix. It may open or close a thought, and do nothing else."""
        return self._unsafe.sub(
            lambda found: found[0] if found[0] in (THINK, END_THINK) else hold(found[0]), prefix
        )

    def _reply(self, reply: Reply, hold: Any, own_turn: bool) -> str:
        start, end = reply.spoken
        text = hold(reply.ids[start:end] if reply.ids else reply.text)
        if not own_turn:
            return text
        opening, closing = (self.vocabulary.controls.get(mark) for mark in (THINK, END_THINK))
        if not start or closing is None:
            return self._opening(reply.prefix, hold) + hold(reply.ids[:start]) + text
        # The marks stay in view, so that a template that drops earlier thinking can.
        thought = tuple(token for token in reply.ids[:start] if token not in (opening, closing))
        prefix = self._opening(reply.prefix.removeprefix(THINK), hold)
        return f"{THINK}{prefix}{hold(thought)}{END_THINK}{text}"

    def _shortened(self, part: Trimmable, cap: int) -> str:
        starts, keep = self._token_starts(part.text), _cap_of(part, cap)
        return part.text[: starts[keep]] if keep < len(starts) else part.text

    def _apply_template(self, turns: list[dict], template: Mapping[str, Any] | None) -> str:
        if template is None:
            return "".join(turn["content"] for turn in turns)
        tokenizer = self.vocabulary.tokenizer
        if not tokenizer.chat_template:
            raise UserError("The model has no chat template. Set role.chat=False for raw prompts.")
        if (key := repr((turns, template))) not in self._templated:
            if len(self._templated) >= _REMEMBERED:
                self._templated.clear()
            try:
                self._templated[key] = tokenizer.apply_chat_template(
                    turns, tokenize=False, add_generation_prompt=True, **template
                )
            except TemplateError as error:
                raise UserError(f"The model's chat template refused a prompt: {error}") from error
        return self._templated[key]

    def _to_ids(self, text: str, held: list[str | tuple[int, ...]]) -> tuple[int, ...]:
        vocabulary = self.vocabulary
        ids: list[int] = []
        pieces = self._markup.split(text)
        run = pieces[0]  # Adjacent text is encoded together, as the tokenizer itself would.
        for control, index, after in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
            piece = None if control else held[int(index)]
            if isinstance(piece, str):
                run += piece + after
                continue
            ids += self._encode(run)
            run = after
            if piece is None:
                ids.append(vocabulary.controls[control])
            for token in piece or ():
                # A control token that the model drew mid-reply must not open a turn either.
                is_control = token in vocabulary.control_ids
                ids += self._encode(vocabulary.decode([token])) if is_control else [token]
        return (*ids, *self._encode(run))


def _cap_of(part: Trimmable, cap: int) -> int:
    return cap if part.max_tokens is None else min(cap, part.max_tokens)
