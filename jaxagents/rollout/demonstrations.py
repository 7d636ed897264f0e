"""Turns supervised examples into calls, so that they go through the same update as rollouts."""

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
    """A Demonstration is one supervised example for a warm start: what a role should reply.

    Set `warm_start.source` to a function that takes a NumPy generator and returns a list of them.
    If the function also has a parameter `task`, it gets each task of `warm_start.tasks` in turn.

    Attributes:
        role: The role that learns it.
        prompt: Anything that `team.ask` takes as a prompt: text, a list of parts, or chat messages.
        reply: The text to learn. With `choices`, it is the indices of the ones to pick.
        choices: The strings that the reply is chosen from, as in `team.ask`.
        prefix: Text that the reply goes on from. It carries no loss.
        tools: The tools that the prompt offers, in OpenAI's form.
        tool_calls: The calls that the role should make after its text, in OpenAI's form.
        thinking: The thought that it should write first. It cannot go with `choices` or a `prefix`.

    Example:
        def demonstrations(rng):
            a, b = rng.integers(10, size=2).tolist()
            return [
                Demonstration("solver", f"{a} + {b}", str(a + b)),
                Demonstration("checker", f"Is {a} even?", [a % 2], choices=["yes", "no"]),
            ]
    """

    role: str
    prompt: Any
    reply: str | Sequence[int]
    choices: Sequence[str] | None = None
    prefix: str = ""
    tools: Sequence[Mapping[str, Any]] = ()
    tool_calls: Sequence[Mapping[str, Any]] = ()
    thinking: str = ""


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
    """Returns a random option. Unlike `rng.choice`, it gives the object and not a NumPy copy."""
    return options[int(rng.integers(len(options)))]
