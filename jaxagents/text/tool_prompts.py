"""Writes tools, calls and results as text, for a chat template that would drop them."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from jinja2 import TemplateError

from jaxagents.text.prompts import Fields, Message, Part
from jaxagents.text.tool_calls import CLOSE, OPEN, as_block
from jaxagents.types.tree import Reply

_OFFER = (
    "You can use these tools:\n{tools}\n\nTo use one, reply with:\n"
    f'{OPEN}\n{{{{"name": "the name", "arguments": {{{{...}}}}}}}}\n{CLOSE}'
)


class Takes(NamedTuple):
    """What a chat template writes into a prompt."""

    tools: bool
    calls: bool
    results: bool
    system: bool


@cache
def takes(template: str) -> Takes:
    """Found by trying. With no template, a prompt is its messages' contents."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    def shows(word: str, *messages: dict[str, Any], tools: Any = None) -> bool:
        try:
            compiled = _compile_jinja_template(template)
            return word in compiled.render(
                messages=list(messages), tools=tools, bos_token="", eos_token=""
            )
        except (TemplateError, TypeError):
            return False

    name, id = "zqtool", "123456789"
    tool = {"name": name, "description": "", "parameters": {"type": "object", "properties": {}}}
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": {}}}
    user = {"role": "user", "content": "?"}
    asked = {"role": "assistant", "content": "", "tool_calls": [call]}
    return Takes(
        shows(name, user, tools=[{"type": "function", "function": tool}]),
        shows(name, user, asked),
        not template
        or shows("zqx", user, asked, {"role": "tool", "tool_call_id": id, "content": "zqx"}),
        shows("zqx", {"role": "system", "content": "zqx"}, user),
    )


def spelt_out(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], template: Takes, tokenizer: str
) -> Sequence[Message]:
    written: list[Message] = []
    for index, (speaker, parts) in enumerate(messages):
        if parts and isinstance(parts[-1], Fields) and not template.calls:
            parts = _with_calls_as_text(parts[:-1], parts[-1], tokenizer)
        if speaker == "tool" and not template.results:
            speaker, parts = "user", ("Tool result: ", *parts)
            if (
                index and messages[index - 1][0] == "tool"
            ):  # Some templates demand that turns alternate.
                parts = (*written.pop()[1], "\n", *parts)
        written.append((speaker, parts))
    if tools and not template.tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        offer, (speaker, parts) = _OFFER.format(tools=listed), written[0]
        if speaker == "system":
            written[0] = speaker, (*parts, "\n\n", offer)
        elif template.system:
            written.insert(0, ("system", (offer,)))
        else:
            written[0] = speaker, (offer, "\n\n", *parts)
    return written


def _with_calls_as_text(
    parts: tuple[Part, ...], fields: Fields, tokenizer: str
) -> tuple[Part, ...]:
    if any(isinstance(part, Reply) and part.spells_calls(tokenizer) for part in parts):
        return parts
    functions = [call["function"] for call in fields.read().get("tool_calls", ())]
    blocks = [as_block(function["name"], function["arguments"]) for function in functions]
    return (*parts, "\n" * bool(blocks and any(map(str, parts))), "\n".join(blocks))
