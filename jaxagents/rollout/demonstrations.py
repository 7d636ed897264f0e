"""Supervised examples, turned into calls so that they go through the same update."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from jaxagents.rollout.config import RolloutConfig
from jaxagents.text.prompts import as_messages
from jaxagents.text.rendering import Renderer
from jaxagents.text.teaching import taught_ids
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Call, Reply

T = TypeVar("T")


@dataclass(frozen=True)
class Demonstration:
    """What a role should reply to a prompt, which is anything that `team.ask` takes."""

    role: str
    prompt: Any
    reply: str | Sequence[int]
    """The text; or with `choices`, the indices of the ones to pick."""
    choices: Sequence[str] | None = None
    prefix: str = ""
    tools: Sequence[Mapping[str, Any]] = ()
    tool_calls: Sequence[Mapping[str, Any]] = ()
    """These are the calls that it should make after its reply. Both are in OpenAI's form."""
    thinking: str = ""
    """This is the thought that it should write first."""


def as_call(shown: Demonstration, config: RolloutConfig) -> Call:
    """Returns a demonstration as the call that a role would have made."""
    role, vocabulary = config.role(shown.role), config.vocabulary(shown.role)
    if isinstance(shown.reply, str) != (shown.choices is None):
        raise UserError("A demonstration's reply is text, or indices if it has `choices`.")
    has_choices = shown.choices is not None
    if shown.thinking and (has_choices or shown.prefix):
        raise UserError("A demonstration's `thinking` cannot go with `choices` or a `prefix`.")
    renderer = Renderer(vocabulary, inlines_thoughts=True)
    prompt = config.prompt(
        shown.role, [shown.prompt], shown.prefix, renderer, shown.tools, has_choices
    )
    allowed: tuple[tuple[int, ...], ...] = ()
    if isinstance(shown.reply, str):
        turn = {"role": "assistant", "content": shown.reply}
        fields = {"reasoning_content": shown.thinking, "tool_calls": shown.tool_calls}
        ids = taught_ids(as_messages([turn | fields])[0], prompt.framing, prompt.thought)
    else:
        choices = vocabulary.choices(shown.choices or (), len(shown.reply))
        ids = choices.spell(shown.reply)
        allowed = choices.along(ids)
    if len(ids) > role.max_tokens:
        raise UserError(
            f"A demonstration for {shown.role!r} has {len(ids)} tokens, "
            f"and that role's max_tokens is {role.max_tokens}."
        )
    return Call(
        shown.role, Reply("", ids=ids), prompt=prompt.ids, allowed=allowed, weights=role.weights
    )


def one_of(options: Sequence[T], rng: np.random.Generator) -> T:
    """Unlike `rng.choice`, it returns the option itself and not a NumPy copy."""
    return options[int(rng.integers(len(options)))]
