"""Tool calls after `[TOOL_CALLS]`, as Mistral's models write them.

Nemo and earlier models write one JSON list of calls. Later ones repeat the mark for each call,
with its name, perhaps its id, and its arguments.
"""

from collections.abc import Iterator

from jaxagents.text.forms.form import Form, ParsedCall, Tools, call_from_object, leading_json
from jaxagents.text.thoughts import ThoughtTags

_CALLS, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


def _parse(text: str, tools: Tools) -> Iterator[ParsedCall]:
    while _CALLS in text:
        text = text.partition(_CALLS)[2]
        if text.lstrip().startswith("["):
            listed, text = leading_json(text)
            yield from map(call_from_object, listed)
            continue
        heading, _, text = text.partition(_ARGS)
        name, _, call_id = heading.partition(_CALL_ID)
        arguments, text = leading_json(text)
        yield call_from_object({"name": name.strip(), "arguments": arguments, "id": call_id})


MISTRAL_THOUGHT = ThoughtTags("[THINK]", "[/THINK]")
MISTRAL = Form((_CALLS, _CALL_ID, _ARGS), _parse)
