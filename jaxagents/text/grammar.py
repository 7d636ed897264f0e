"""Constrains a reply to a JSON schema or to a tool call, through llguidance."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from jaxagents.text.tool_calls import Tools, json_rule
from jaxagents.text.vocabulary import END_THINK, Vocabulary
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Allowed

_LISTED = 32
"""So many ids are kept as a list, and more as a bit for each token."""


class Matcher:
    def __init__(self, inner: Any, size: int) -> None:
        self._inner, self._size = inner, size

    def mask(self) -> bytes:
        return self._inner.compute_bitmask()[: -(-self._size // 8)]

    def take(self, token: int) -> bool:
        return self._inner.consume_token(token)


class Grammar:
    def __init__(self, vocabulary: Vocabulary, lark: str) -> None:
        tokenizer, self._size = _tokenizer(vocabulary), vocabulary.size
        from llguidance import LLMatcher

        self._start = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0)
        if self._start.is_error():
            cause = self._start.get_error().strip().partition("\n")[0]
            raise UserError(f"The schema cannot constrain decoding: {cause[:300]}")
        self._lark = lark

    def __repr__(self) -> str:
        return self._lark

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grammar) and self._lark == other._lark

    def __hash__(self) -> int:
        return hash(self._lark)

    def matcher(self) -> Matcher:
        return Matcher(self._start.deep_copy(), self._size)

    def along(self, ids: Sequence[int]) -> tuple[Allowed, ...]:
        matcher, sets = self.matcher(), []
        for token in ids:
            sets.append(_allowed(matcher.mask()))
            if not matcher.take(token):
                raise UserError("A reply left its schema. The engine must heed `request.grammar`.")
        return tuple(sets)


@lru_cache(1024)  # Masks recur, and calls then share one copy.
def _allowed(mask: bytes) -> Allowed:
    ids = np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))
    return tuple(ids.tolist()) if len(ids) <= _LISTED else mask


def grammar_of(
    vocabulary: Vocabulary, schema: Mapping[str, Any] | None, tools: Tools, thinks: bool
) -> Grammar:
    """For a reply that is JSON of `schema`, or one call of one of `tools`."""
    return _grammar(vocabulary, json.dumps([schema, tools]), thinks)


@lru_cache(256)
def _grammar(vocabulary: Vocabulary, given: str, thinks: bool) -> Grammar:
    def spell(marker: str) -> str:
        token = vocabulary.controls.get(marker)
        return json.dumps(marker) if token is None else f"<[{token}]>"

    schema, tools = json.loads(given)
    options = [vocabulary.tool_form.rule(name, own, spell) for name, own in tools.items()]
    options += [] if schema is None else [json_rule(schema)]
    thought = ""
    if thinks and END_THINK in vocabulary.controls:
        thought = rf"/(.|\n)*/ {spell(END_THINK)} /\n{{0,2}}/"
    return Grammar(vocabulary, f"start: {thought} ({' | '.join(options)})")


@lru_cache(8)
def _tokenizer(vocabulary: Vocabulary) -> Any:
    try:
        from llguidance import LLTokenizer
    except ImportError:
        raise UserError(
            "A schema or a required tool call needs the extra `agents`. In a clone of the "
            "project, run: pip install '.[agents]'"
        ) from None
    try:
        return LLTokenizer(vocabulary.as_json(), vocabulary.size, list(vocabulary.stop_ids))
    except ValueError as error:
        raise UserError(f"This model's tokenizer cannot follow a schema: {error}") from error
