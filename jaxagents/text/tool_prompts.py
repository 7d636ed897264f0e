"""Writes tools and their results as text, for a chat template that would drop them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxagents.text.forms.hermes import CLOSE, OPEN
from jaxagents.text.prompts import Marked, Message, Part
from jaxagents.text.template import ChatTemplate

_HOW_TO_CALL = (
    f'\n\nTo use one, reply with:\n{OPEN}\n{{"name": "the name", "arguments": {{...}}}}\n{CLOSE}'
)


def with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """Returns the messages with each run of tool results as one message from the user.

    They are joined because some templates demand that turns alternate.
    """
    written: list[Message] = []
    previous = ""
    for speaker, parts in messages:
        if speaker != "tool":
            written.append((speaker, parts))
        else:
            earlier = (*written.pop()[1], "\n") if previous == "tool" else ()
            written.append(("user", (*earlier, "Tool result: ", *parts)))
        previous = speaker
    return written


def with_tools_as_text(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], template: ChatTemplate
) -> list[Message]:
    """Returns the messages with an account of the tools, and of how to call one, at their start."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    offer: tuple[Part, ...] = (f"You can use these tools:\n{listed}", Marked(_HOW_TO_CALL))
    (speaker, parts), *rest = messages
    if speaker == "system":
        return [(speaker, (*parts, "\n\n", *offer)), *rest]
    if template.source and template.writes_system:
        return [("system", offer), *messages]
    return [(speaker, (*offer, "\n\n", *parts)), *rest]
