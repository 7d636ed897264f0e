"""What a form of tool calls must define, and the parts that the JSON forms share."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxagents.text.lark import Rules
from jaxagents.text.schemas import Schema

Tools = Mapping[str, Mapping[str, Any]]
"""Maps each tool's name to the JSON schema of its arguments."""

PROBE_NAME, PROBE_KEY, PROBE_VALUE = "zqtool", "zqkey", "zqvalue"
"""A template is given a call of this name, with this one argument, to show how it writes calls."""


class ParsedCall(NamedTuple):
    """Holds one tool call as the model wrote it. `id` is None if it wrote none."""

    name: str
    arguments: dict[str, Any]
    id: Any = None


def _json_arguments(schema: Schema, rules: Rules) -> str:
    return schema.rule(schema.root)


@dataclass(frozen=True)
class Form:
    """Describes how one family writes tool calls.

    The text around a call's name and arguments is not described here. Prompts, warm starts and
    grammars all take it from the model's chat template.
    """

    marks: tuple[str, ...]
    """These strings belong to the form, and may be special tokens. The first opens a call."""
    parse: Callable[[str, Tools], Iterator[ParsedCall]]
    """This reads the text from the first call on, and raises `ValueError` if it is malformed."""
    find: Callable[[str, Tools], int] | None = None
    """This returns where the calls begin, or -1. By default they begin at the first mark."""
    close: str = ""
    """This ends one call, if the form has such a mark."""
    stop: str = ""
    """This token ends a turn that has calls, if the form has one of its own for that."""
    other_examples: tuple[str, ...] = ()
    """These are ways in which the models write the probe's call, and their template does not."""
    probe_pattern: str = rf'\{{\s*"{PROBE_KEY}"\s*:\s*"{PROBE_VALUE}"\s*\}}'
    """This regular expression matches the probe's argument as the form writes it."""
    arguments_rule: Callable[[Schema, Rules], str] = _json_arguments
    """This returns the grammar of one tool's arguments."""

    def read(self, text: str, tools: Tools) -> tuple[str, list[ParsedCall]]:
        """Returns the text before the calls, and the calls. A malformed one is a `ValueError`."""
        start = self.find(text, tools) if self.find else text.find(self.marks[0])
        if start < 0:
            return text, []
        try:
            calls = list(self.parse(text[start:], tools))
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        if not calls:
            raise ValueError("it names no tool")
        for call in calls:
            if call.name not in tools:
                raise ValueError(f"there is no tool {call.name[:40]!r}")
        return text[:start], calls


def leading_json(text: str) -> tuple[Any, str]:
    """Returns the JSON value that `text` begins with, and the text after it.

    Reading the value first keeps a mark inside one of its strings from ending the call.
    """
    text = text.lstrip()
    value, end = json.JSONDecoder().raw_decode(text)
    return value, text[end:]


def call_from_object(written: Any) -> ParsedCall:
    """Returns the call that a JSON object with a name and arguments stands for."""
    if not (isinstance(written, dict) and isinstance(written.get("name"), str)):
        raise ValueError("it lacks a name")
    arguments = written.get("arguments", written.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are no JSON object")
    return ParsedCall(written["name"], arguments, written.get("id"))
