"""Tool calls as JSON with no mark around it, as Llama 3.1 and later write them."""

import json
import re
from collections.abc import Iterator

from jaxagents.text.forms.form import Form, ParsedCall, Tools, call_from_object, leading_json

_PYTHON_TAG = "<|python_tag|>"
_OPENING = r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*'


def _find(text: str, tools: Tools) -> int:
    """Tells a call from a reply that is other JSON, such as `{"name": "Ada", "age": 3}`."""
    offered = "|".join(re.escape(json.dumps(name, ensure_ascii=False)) for name in tools)
    has_arguments = rf'{_OPENING}"[^"]*"\s*,\s*"(?:parameters|arguments)"'
    only_names_a_tool = rf'{_OPENING}(?:{offered})\s*(?:\}}|,?\s*"?\w*$)'
    found = re.search(f"{re.escape(_PYTHON_TAG)}|{has_arguments}|{only_names_a_tool}", text)
    if not found:
        return -1
    if text[: found.start()].strip() and found[0] != _PYTHON_TAG:
        try:
            list(_parse(text[found.start() :], tools))
        except (ValueError, RecursionError):
            return -1  # The reply goes on after it, so it only quotes a call.
    return found.start()


def _parse(text: str, tools: Tools) -> Iterator[ParsedCall]:
    text = text.removeprefix(_PYTHON_TAG)
    while text := text.lstrip("; \n"):
        written, text = leading_json(text)
        yield call_from_object(written)


BARE_JSON = Form((_PYTHON_TAG,), _parse, _find)
