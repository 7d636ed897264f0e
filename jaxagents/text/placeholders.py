"""Keeps text and sampled ids out of a chat template's sight, and turns its output into ids.

Before a template runs, earlier replies and text that looks like a control token are swapped for
placeholders. Every control token in its output is therefore the template's own.
"""

import re
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

from jaxagents.text.vocabulary import Vocabulary

_OPEN, _CLOSE = "\ue000", "\ue001"  # These are private-use characters.
PLACEHOLDER = f"{_OPEN}\\d+{_CLOSE}"


class _Span(NamedTuple):
    """Holds text that ends in a control token or a reply, so nothing later changes its ids."""

    text: str
    ids_so_far: int


class Tokenized(NamedTuple):
    """Holds the ids of a rendered text, and the spans that a longer text may take over."""

    ids: tuple[int, ...] = ()
    spans: Sequence[_Span] = ()


class Placeholders:
    """Holds what the placeholders of one tree's prompts stand for."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._unsafe, self._markup = _patterns(vocabulary.control_pattern)
        self._held: list[str | Sequence[int]] = []

    def _hold(self, piece: str | Sequence[int]) -> str:
        self._held.append(piece)
        return f"{_OPEN}{len(self._held) - 1}{_CLOSE}"

    def for_text(self, text: str) -> str:
        """Returns a placeholder for plain text."""
        return self._hold(text)

    def for_ids(self, ids: Sequence[int], marks: Collection[str] = ()) -> str:
        """Returns a placeholder for sampled ids.

        A control token that the model drew in mid-reply must not open a turn either. So it is
        spelt out as text, unless it is one of `marks`.
        """
        vocabulary = self._vocabulary
        if vocabulary.control_ids.isdisjoint(ids):
            return self._hold(ids)
        forbidden = vocabulary.control_ids - {vocabulary.controls.get(mark) for mark in marks}
        safe: list[int] = []
        for token in ids:
            safe += vocabulary.encode(vocabulary.decode([token])) if token in forbidden else [token]
        return self._hold(safe)

    def escaped(self, text: str, marks: tuple[str, ...] = ()) -> str:
        """Returns text in which only `marks` can become control tokens. A mark may hold several."""
        unsafe = _or_marks(self._unsafe, marks) if marks else self._unsafe
        return unsafe.sub(lambda hit: hit[0] if hit[0] in marks else self._hold(hit[0]), text)

    def escaped_within(self, value: Any) -> Any:
        """Returns a JSON value with each of its strings escaped."""
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped_within(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.escaped_within, value))
        return self.escaped(value) if isinstance(value, str) else value

    def tokenize(self, text: str, earlier: Tokenized | None = None) -> Tokenized:
        """Returns the ids of rendered text, taking from `earlier` as much as the text repeats."""
        earlier = earlier or Tokenized()
        spans, start = [], 0
        for span in earlier.spans:  # A template may rewrite any past turn, so each is checked.
            if not text.startswith(span.text, start):
                break
            spans.append(span)
            start += len(span.text)
        known = spans[-1].ids_so_far if spans else 0
        encode, ids = self._vocabulary.encode, list[int]()
        # Adjacent text is encoded together, as the tokenizer itself would.
        adjacent, position = "", start
        for mark in self._markup.finditer(text, start):
            piece = [self._vocabulary.controls[mark[1]]] if mark[1] else self._held[int(mark[2])]
            adjacent += text[position : mark.start()]
            position = mark.end()
            if isinstance(piece, str):
                adjacent += piece
                continue
            ids += encode(adjacent)
            ids += piece
            spans.append(_Span(text[start:position], known + len(ids)))
            adjacent, start = "", position
        ids += encode(adjacent + text[position:])
        return Tokenized(earlier.ids[:known] + tuple(ids), spans)


@cache
def _or_marks(pattern: re.Pattern, marks: tuple[str, ...]) -> re.Pattern:
    """Returns a pattern that matches a whole mark before it tries `pattern`."""
    return re.compile("|".join([*map(re.escape, filter(None, marks)), pattern.pattern]))


@cache
def _patterns(controls: str) -> tuple[re.Pattern, re.Pattern]:
    """Returns what is escaped in a message, and what is not plain text in a rendered prompt."""
    return re.compile(f"{controls}|{_OPEN}"), re.compile(f"({controls})|{_OPEN}(\\d+){_CLOSE}")
