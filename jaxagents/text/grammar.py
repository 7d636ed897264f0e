"""Constrains a reply to a JSON schema or to a tool call, through llguidance."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from jaxagents.text.forms.form import PROBE_NAME, Tools
from jaxagents.text.lark import ANY_TEXT, Rules, any_of, literal, regex, without
from jaxagents.text.schemas import Schema
from jaxagents.text.template import PROBE_ID, ChatTemplate
from jaxagents.text.thoughts import Thought
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Allowed

_LISTED = 32
"""Up to so many allowed ids are kept as a list, and more as a bit for each token."""


class Matcher:
    """Follows one reply through a grammar."""

    def __init__(self, inner: Any, size: int) -> None:
        self._inner, self._size = inner, size

    def mask(self) -> bytes:
        """Returns a bit for each token, which says whether it may come next."""
        return self._inner.compute_bitmask()[: -(-self._size // 8)]

    def take(self, token: int) -> bool:
        """Moves past a token, and says whether it was allowed."""
        return self._inner.consume_token(token)


class Grammar:
    """Holds a grammar that is compiled for one tokenizer. Equal grammars compare equal."""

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
        """Returns a matcher at the start of a reply."""
        return Matcher(self._start.deep_copy(), self._size)

    def along(self, ids: Sequence[int]) -> tuple[Allowed, ...]:
        """Returns the ids that each token of a reply was drawn from."""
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
    template: ChatTemplate, schema: Mapping[str, Any] | None, tools: Tools, thought: Thought
) -> Grammar:
    """Returns the grammar of a reply that is JSON of `schema`, or one call of one of `tools`.

    `thought` is where the prompt leaves the reply's thought, which may come first.
    """
    return _grammar(template, json.dumps([schema, tools]), thought)


@lru_cache(256)
def _grammar(template: ChatTemplate, given: str, thought: Thought) -> Grammar:
    vocabulary = template.vocabulary
    rules = Rules(vocabulary.controls, vocabulary.control_pattern)
    _tokenizer(vocabulary)  # This names the extra to install, before anything else imports it.
    schema, tools = json.loads(given)
    options = []
    for name, parameters in tools.items():
        # Every form refuses the schemas that JSON refuses, such as one with `not`.
        Grammar(vocabulary, rules.grammar(Schema(parameters).rule(parameters)))
        options.append(_call_rule(template, name, Schema(parameters), rules))
    if schema is not None:
        options.append(f"{rules.exactly(template.tags.answer)} {Schema(schema).rule(schema)}")
    start = f"{_thought_rule(template, thought, rules)} {any_of(options)}"
    return Grammar(vocabulary, rules.grammar(start))


def _call_rule(template: ChatTemplate, name: str, schema: Schema, rules: Rules) -> str:
    """Returns the grammar of one tool's call: the template's own example, with gaps to fill."""
    form = template.calls.form

    def fixed(text: str) -> str:
        pieces = (piece.replace(PROBE_NAME, name) for piece in text.split(PROBE_ID))
        return " /[A-Za-z0-9]{9}/ ".join(map(rules.exactly, pieces))

    arguments, options = form.arguments_rule(schema, rules), []
    for example in (template.calls.example, *form.other_examples):
        before, after = re.split(form.probe_pattern, example, maxsplit=1)
        options.append(f"{fixed(before)} {arguments} {fixed(after)}")
    return any_of(options)


def _thought_rule(template: ChatTemplate, thought: Thought, rules: Rules) -> str:
    """Returns the grammar of what may come before the answer, which is nothing or a thought."""
    vocabulary, tags = template.vocabulary, template.tags
    if thought is Thought.CLOSED or (thought is Thought.UNOPENED and not template.knows_thoughts):
        return ""
    if vocabulary.begins_with_control(tags.close):
        # Spelt out in plain tokens, the closing tag would also end the thought for a reader.
        text = rules.terminal(without(re.escape(tags.close)))
        rest = f"{text} {rules.exactly(tags.close)}"
    else:
        rest = rules.shortest(f"{regex(ANY_TEXT)} {literal(tags.close)}")
    if not tags.answer:  # A header follows the thought at once.
        rest += r" /\n{1,2}/?"
    return rest if thought is Thought.OPEN else f"({rules.exactly(tags.open)} {rest})?"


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
