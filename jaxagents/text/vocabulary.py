"""Text to ids and back. No text can become a control token here."""

import hashlib
import json
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from jaxagents.support.hub import read_json
from jaxagents.text.encoding import Encoder
from jaxagents.text.tokenizer import load_tokenizer
from jaxagents.text.tool_calls import MARKERS, Form, form_of, read_calls
from jaxagents.types.engine import Choices, Completion, Request
from jaxagents.types.errors import ActionError, UserError
from jaxagents.types.tree import Reply, ToolCall

THINK, END_THINK = "<think>", "</think>"


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        try:
            self.tokenizer = load_tokenizer(folder)
            spec = json.loads(self.tokenizer.backend_tokenizer.to_str())
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"Cannot load the tokenizer in {folder}: {error}") from error
        # Qwen does not mark `<think>` or `<tool_response>` as special, yet they steer the model.
        for token in spec["added_tokens"]:
            token["special"] |= bool(re.fullmatch("<.+>", token["content"]))
        self.controls = {t["content"]: t["id"] for t in spec["added_tokens"] if t["special"]}
        self.control_ids = frozenset(self.controls.values())
        longest_first = sorted(self.controls, key=len, reverse=True)
        self.control_pattern = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._plain = Tokenizer.from_str(json.dumps({**spec, "truncation": None, "padding": None}))
        self._plain.encode_special_tokens = True
        encoder = Encoder(self._plain, spec)
        self.encode, self.shortened = encoder.encode, encoder.shortened
        self.special_tokens = self.tokenizer.special_tokens_map
        self.size: int = len(self.tokenizer)
        self.stop_ids = self._read_stop_ids(folder)
        self.name = ""
        """Among a run's models, those whose ids mean the same have the same name."""

    @cached_property
    def template(self) -> str:
        """The chat template that tools go through, or nothing."""
        return self.tokenizer.get_chat_template(tools=[]) if self.tokenizer.chat_template else ""

    @cached_property
    def tool_form(self) -> Form:
        return form_of(self.template)

    @cached_property
    def end_of_turn(self) -> int:
        """The stop id that the template ends a turn with."""
        return next(
            (n for n in self.stop_ids if self.decode([n]) in self.template), self.stop_ids[0]
        )

    def spell_calls(self, functions: Sequence[Mapping[str, Any]]) -> list[int]:
        """Tool calls as the model should write them."""
        ids, marks = (
            list[int](),
            "|".join(re.escape(m) for m in MARKERS if m in self.controls) or "(?!)",
        )
        for number, one in enumerate(functions):
            if re.search(marks, json.dumps(one)):
                raise UserError("A demonstrated tool call holds a mark of a tool call in its text.")
            text = "\n" * bool(number) + self.tool_form.write(one["name"], one["arguments"])
            for n, piece in enumerate(re.split(f"({marks})", text)):
                ids += [self.controls[piece]] if n % 2 else self.encode(piece)
        return ids

    def as_json(self) -> str:
        return self._plain.to_str()

    def agrees_with(self, other: "Vocabulary") -> bool:
        return self.tokenizer.get_vocab() == other.tokenizer.get_vocab()

    def _read_stop_ids(self, folder: Path) -> tuple[int, ...]:
        """The tokenizer's end id, then every other that a config file names."""
        found = [self.tokenizer.eos_token_id]
        for name in ("generation_config.json", "config.json"):
            ids = read_json(folder / name).get("eos_token_id")
            found += ids if isinstance(ids, list) else [ids]
        if all(stop is None for stop in found):
            raise UserError(f"The model in {folder} names no end-of-sequence token.")
        return tuple(dict.fromkeys(stop for stop in found if stop is not None))

    def decode(self, ids: Sequence[int]) -> str:
        return self._plain.decode(list(ids), skip_special_tokens=False)

    def stop_length(self, ids: Sequence[int], stop: Sequence[str], thinks: bool) -> int | None:
        """How many ids it takes to complete a stop string. One in a thought does not count."""

        def stopped(text: str) -> bool:
            spoken = text if END_THINK in stop else split_thought(text, thinks)[1]
            return any(mark in spoken for mark in stop)

        return self._length_until(ids, stopped)

    def _length_until(self, ids: Sequence[int], holds: Callable[[str], bool]) -> int | None:
        if not holds(self.decode(ids)):
            return None
        return bisect_left(range(len(ids)), True, key=lambda n: holds(self.decode(ids[:n])))

    def choices(self, options: Sequence[str], count: int) -> Choices:
        if not 1 <= count <= len(options):
            raise ActionError(f"Cannot pick {count} of {len(options)} choices.")
        encoded = tuple(tuple(self.encode(option)) for option in options)
        used = {token for option in encoded for token in option} if count > 1 else set()
        free = [ids for ids in map(self.encode, ",;\n|") if len(ids) == 1 and ids[0] not in used]
        if count > 1 and not free:
            raise ActionError("To pick several choices, one of , ; | or a newline must be in none.")
        return Choices(encoded, count, free[0][0] if free else -1, self.stop_ids[0], tuple(options))

    def read(self, request: Request, done: Completion) -> Reply:
        if done.reply:
            return done.reply
        reply = self.reply(
            done.ids, cut=done.cut, prefix=request.prefix, stop=request.stop, thinks=request.thinks
        )
        if request.tools:
            return self._with_tool_calls(reply, request)
        if not (choices := request.choices):
            return reply
        self._refuse_lookalikes(choices)  # Not in `choices`, as an endpoint picks by their text.
        picked = choices.picked(done.ids)
        return replace(reply, picked=picked, text=", ".join(choices.texts[i] for i in picked))

    def _with_tool_calls(self, reply: Reply, request: Request) -> Reply:
        functions = (tool["function"] for tool in request.tools)
        tools = {one["name"]: one.get("parameters") or {} for one in functions}
        try:
            text, calls = read_calls(self.tool_form, reply.text, tools)
        except ValueError as error:
            # JSON of the schema may look like the start of a call.
            return (
                reply
                if request.schema is not None and not reply.cut
                else replace(reply, malformed=str(error))
            )
        if request.must_call and not calls:
            return replace(reply, malformed="the reply ended before it")
        made = (ToolCall.of(call_id(request.seed, n), *call) for n, call in enumerate(calls))
        return replace(reply, text=text.strip(), calls=tuple(made))

    def _refuse_lookalikes(self, choices: Choices) -> None:
        """Of two different choices with the same ids, the first would always be picked."""
        first_with: dict[tuple[int, ...], str] = {}
        for ids, text in zip(choices.options, choices.texts, strict=True):
            first = first_with.setdefault(ids, text)
            if unicodedata.normalize("NFC", first) != unicodedata.normalize("NFC", text):
                raise UserError(
                    f"The model cannot tell the choices {first!r} and {text!r} apart: its "
                    f"tokenizer reads both as {self.decode(ids)!r}. Use words that it knows."
                )

    def reply(
        self, ids: Sequence[int], *, cut: bool, prefix: str, stop: Sequence[str], thinks: bool
    ) -> Reply:
        """The view of sampled ids. `thinks` says that the prompt has opened a thought."""
        end = len(ids) - (ids[-1] in self.stop_ids and not cut)
        start, (thinking, text) = 0, split_thought(self.decode(ids[:end]), thinks)
        if thinking is not None:
            start = self._length_until(ids[:end], lambda seen: END_THINK in seen) or end
        return Reply(
            before_stop(text, stop).strip(),
            (thinking or "").strip(),
            cut,
            ids=tuple(ids),
            spoken=(start, end),
            prefix=prefix,
            tokenizer=self.name,
        )


def call_id(seed: int, index: int) -> str:
    """The same in every replay. Mistral's templates demand nine letters or digits."""
    return hashlib.sha256(f"{seed} {index}".encode()).hexdigest()[:9]


def before_stop(text: str, stop: Sequence[str]) -> str:
    """Up to the stop string that starts first, whatever their order."""
    return text[: min((text.index(mark) for mark in stop if mark in text), default=len(text))]


def split_thought(text: str, thinks: bool) -> tuple[str | None, str]:
    """A reply's opening thought, if it has one, and what follows."""
    if not (thinks or text.lstrip().startswith(THINK)):
        return None, text
    thinking, _, spoken = text.lstrip().removeprefix(THINK).partition(END_THINK)
    return thinking, spoken.lstrip()
