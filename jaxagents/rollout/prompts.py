"""The parts that a prompt is made of."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxagents.errors import UserError
from jaxagents.tree import Passage, Reply


@dataclass(frozen=True)
class Trimmable:
    text: str
    max_tokens: int | None = None


Part = str | Reply | Trimmable
Message = tuple[str, tuple[Part, ...]]
"""A speaker (system, user, assistant or tool) and what it says."""


def trimmable(material: Any, max_tokens: int | None = None) -> list[Part]:
    """Marks text that may lose its end if the prompt is too long. The longest is cut first.

    `material` is a string or a passage, or a list of them, which gives a line each.
    `max_tokens` caps each one even when the prompt fits.
    """
    if isinstance(material, str | Passage | Reply) or not isinstance(material, Iterable):
        return [Trimmable(str(material), max_tokens)]
    lines = [trimmable(item, max_tokens) for item in material]
    return [part for line in lines for part in ("\n", *line)][1:]


def as_messages(prompt: Iterable[Any], system: str = "") -> tuple[Message, ...]:
    """Parts become one user message. Chat messages stay as they are."""
    items = _flatten(prompt)
    if any(isinstance(item, Mapping) for item in items):
        if not all(isinstance(m, Mapping) and {"role", "content"} <= m.keys() for m in items):
            raise UserError("A prompt is either parts, or messages with a 'role' and a 'content'.")
        messages = [(item["role"], _parts([item["content"]])) for item in items]
    else:
        messages = [("user", _parts(items))]
    if system and messages[0][0] != "system":
        messages.insert(0, ("system", (system,)))
    return tuple(messages)


def _flatten(items: Iterable[Any]) -> list[Any]:
    nested = (_flatten(item) if isinstance(item, list | tuple) else [item] for item in items)
    return [item for some in nested for item in some]


def _parts(items: Iterable[Any]) -> tuple[Part, ...]:
    parts = _flatten(items)
    for part in parts:
        if not isinstance(part, Part | Passage | int | float):
            raise UserError(
                f"A prompt cannot hold a {type(part).__name__}. "
                "Use text, numbers, replies, passages, trimmable(...) or lists of them."
            )
    return tuple(part if isinstance(part, Part) else str(part) for part in parts)
