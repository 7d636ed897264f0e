"""Supervised examples, turned into calls so that they go through the same update."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from jaxagents.rollout.config import RolloutConfig
from jaxagents.text.prompts import text_of, tool_call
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
    """Those that it is offered, and those that it should make after its reply, in OpenAI's form."""


def as_call(shown: Demonstration, config: RolloutConfig) -> Call:
    role, vocabulary = config.role(shown.role), config.vocabulary(shown.role)
    prompt = config.prompt(shown.role, [shown.prompt], shown.prefix, tools=shown.tools)
    allowed: tuple[tuple[int, ...], ...] = ()
    if isinstance(shown.reply, str) != (shown.choices is None):
        raise UserError("A demonstration's reply is text, or indices if it has `choices`.")
    if isinstance(shown.reply, str):
        calls = vocabulary.spell_calls([tool_call(one)["function"] for one in shown.tool_calls])
        gap = "\n" * bool(shown.reply and calls)
        ids = (*vocabulary.encode(shown.reply + gap), *calls, vocabulary.end_of_turn)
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


def demonstrations_in(
    role: str, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]]
) -> list[Demonstration]:
    """One for each of the assistant's turns."""
    return [
        Demonstration(
            role,
            messages[:n],
            text_of(turn["content"]),
            tools=tools,
            tool_calls=turn.get("tool_calls") or (),
        )
        for n, turn in enumerate(messages)
        if n and turn["role"] == "assistant"
    ]


def one_of(options: Sequence[T], rng: np.random.Generator) -> T:
    """Unlike `rng.choice`, it returns the option itself and not a NumPy copy."""
    return options[int(rng.integers(len(options)))]
