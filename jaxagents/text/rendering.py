"""Turns messages into a prompt's ids, at a cost that follows what is new in them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from jaxagents.text.placeholders import Placeholders, Tokenized
from jaxagents.text.prompts import Message
from jaxagents.text.template import ChatTemplate
from jaxagents.text.thoughts import Thought, ThoughtTags
from jaxagents.text.turns import TurnWriter
from jaxagents.text.vocabulary import Vocabulary


class Framing(NamedTuple):
    """Holds all that decides a prompt, apart from its messages."""

    template: ChatTemplate
    arguments: Mapping[str, Any]
    """These are the template's own, such as `tools` and `enable_thinking`."""
    prefix: str = ""
    """The reply goes on from this text."""
    answers_at_once: bool = False
    """This is set for a reply that has no room for a thought, such as one of some choices."""


class Rendering(NamedTuple):
    """Holds a prompt's ids, and where they leave the reply's thought."""

    tokenized: Tokenized
    thought: Thought


@dataclass(eq=False)
class _Turn:
    """Holds one message as the template gets it."""

    message: dict[str, Any]
    latest: Tokenized | None = None
    """This prompt ended in the message. A longer conversation probably starts as it did."""


class Renderer:
    """Renders the prompts of one tree, whose branches and turns repeat each other."""

    def __init__(self, vocabulary: Vocabulary, inlines_thoughts: bool = False) -> None:
        self._placeholders = Placeholders(vocabulary)
        self._writer = cache(
            partial(TurnWriter, placeholders=self._placeholders, inlines_thoughts=inlines_thoughts)
        )
        self._turns: dict[tuple, _Turn] = {}
        self._renderings: dict[tuple, Rendering] = {}

    def escaped(self, value: Any) -> Any:
        """Returns a JSON value whose strings stay text, even if a template writes them out."""
        return self._placeholders.escaped_within(value)

    def render(self, messages: Sequence[Message], cap: int, framing: Framing) -> Rendering:
        """Returns a prompt in which each trimmable part keeps at most `cap` tokens."""
        template, writer = framing.template, self._writer(framing.template)
        turns = []
        for message in messages:
            if (turn := self._turns.get((message, cap, template))) is None:
                turn = self._turns[message, cap, template] = _Turn(writer.write(message, cap))
            turns.append(turn)
        key = (*turns, repr(framing[1:]))  # A template's arguments need not hash.
        if (rendering := self._renderings.get(key)) is None:
            arguments = escaped_tools(framing.arguments, self._placeholders)
            text = template.render([turn.message for turn in turns], arguments)
            opening, thought = _opening(text, writer.prefix(framing.prefix), framing)
            earlier = next((turn.latest for turn in reversed(turns) if turn.latest), None)
            text = writer.without_stand_ins(text) + opening
            turns[-1].latest = self._placeholders.tokenize(text, earlier)
            rendering = self._renderings[key] = Rendering(turns[-1].latest, thought)
        return rendering


def escaped_tools(arguments: Mapping[str, Any], placeholders: Placeholders) -> dict[str, Any]:
    """Returns a template's arguments, with the text of the tools among them escaped."""
    return {**arguments, "tools": placeholders.escaped_within(arguments.get("tools"))}


def thought_after(text: str, tags: ThoughtTags) -> Thought:
    """Returns where the output of a template leaves the reply's thought."""
    ending = text[-64:].rstrip()
    if ending.endswith(tags.open):
        return Thought.OPEN
    return Thought.CLOSED if ending.endswith(tags.answer or tags.close) else Thought.UNOPENED


def _opening(text: str, prefix: str, framing: Framing) -> tuple[str, Thought]:
    """Returns what follows the template's `text` in a prompt, and where it leaves the thought."""
    tags = framing.template.tags
    thought = thought_after(text, tags)
    if tags.open in prefix or tags.close in prefix:
        is_open = prefix.rfind(tags.open) > prefix.rfind(tags.close)
        if thought is Thought.OPEN and prefix.startswith(tags.open):
            prefix = prefix.removeprefix(tags.open).removeprefix(tags.padding)
        if not is_open and tags.answer not in prefix:
            prefix = prefix.replace(tags.close, tags.close + tags.answer)
        return prefix, Thought.OPEN if is_open else Thought.CLOSED
    if not (prefix or framing.answers_at_once):
        return "", thought
    if thought is Thought.OPEN and framing.template.source:
        # Left open, the thought would swallow the answer.
        return tags.ending + tags.answer + prefix, Thought.CLOSED
    if thought is Thought.UNOPENED and tags.answer:
        return tags.answer + prefix, Thought.CLOSED
    return prefix, thought
