"""Tool calls as JSON between `<tool_call>` tags, as Hermes, Qwen2.5, Qwen3 and SmolLM3 write."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from jaxagents.text.forms.form import Form, ParsedCall, Tools, call_from_object, leading_json

OPEN, CLOSE = "<tool_call>", "</tool_call>"


def write_call(name: str, arguments: Mapping[str, Any]) -> str:
    """Returns one call in this form, for a template that would write none."""
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"{OPEN}\n{call}\n{CLOSE}"


def _parse(text: str, tools: Tools) -> Iterator[ParsedCall]:
    while OPEN in text:
        written, text = leading_json(text.partition(OPEN)[2])
        # Models often end their turn in place of closing the last call.
        if text.strip() and not text.lstrip().startswith(CLOSE):
            raise ValueError(f"its JSON is not followed by {CLOSE}")
        yield call_from_object(written)


HERMES = Form((OPEN, CLOSE), _parse, close=CLOSE)
