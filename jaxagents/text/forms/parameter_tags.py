"""Tool calls in `<function=...>` and `<parameter=...>` tags, as Qwen3.5 and Qwen3-Coder write.

Text stands bare between its tags, and any other value is JSON or one of Python's three constants.
So only the tool's schema can tell the text `7` from the number.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from jaxagents.text.forms.form import PROBE_KEY, PROBE_VALUE, Form, ParsedCall, Tools
from jaxagents.text.forms.hermes import CLOSE, OPEN
from jaxagents.text.lark import Rules, any_of, literal, without
from jaxagents.text.schemas import Branch, Schema, Subschema
from jaxagents.types.errors import UserError

_FUNCTION = re.compile(r"\s*<function=([^>]*)>")
# A value may hold a closing tag. Only one that the next tag follows ends it.
_NEXT_TAG = r"\s*(?:<parameter=|</function>)"
_PARAMETER = re.compile(rf"\s*<parameter=([^>]*)>\n?(.*?)\n?</parameter>(?={_NEXT_TAG})", re.S)
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_END = literal("\n</parameter>\n")


def _parse(text: str, tools: Tools) -> Iterator[ParsedCall]:
    while OPEN in text:
        text = text.partition(OPEN)[2]
        if not (function := _FUNCTION.match(text)):
            raise ValueError("it has no <function> tag")
        written, position = {}, function.end()
        while parameter := _PARAMETER.match(text, position):
            written[parameter[1]] = parameter[2]
            position = parameter.end()
        text = text[position:].lstrip()
        if not text.startswith("</function>"):
            raise ValueError("a <parameter> or <function> tag is not closed")
        yield ParsedCall(function[1], _typed_arguments(written, Schema(tools.get(function[1], {}))))


def _typed_arguments(written: Mapping[str, str], schema: Schema) -> dict[str, Any]:
    """Returns the arguments with the types of the first branch of the schema that they fit."""
    readings = []
    with suppress(UserError):  # A schema that cannot be followed declares no types.
        for branch in schema.branches(schema.root):
            reading = {key: _typed(text, branch.of(key), schema) for key, text in written.items()}
            if schema.accepts(schema.root, reading):
                return reading
            readings.append(reading)
    if readings:
        return readings[0]
    return {key: _typed(text, True, Schema({})) for key, text in written.items()}


def _typed(text: str, declared: Subschema, schema: Schema) -> Any:
    """Returns the value that `text` spells, unless it is meant as text."""
    spelt = text.strip()
    try:
        # Python would read the words `NaN` and `Infinity` as numbers, which JSON does not have.
        is_python = spelt in _PYTHON_CONSTANTS
        value = _PYTHON_CONSTANTS[spelt] if is_python else json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, str):
        return text
    may_be_text = any("string" in branch.types for branch in schema.branches(declared))
    return text if may_be_text and not schema.accepts(declared, value) else value


def _arguments_rule(schema: Schema, rules: Rules) -> str:
    def parameter(key: str, branch: Branch) -> str:
        opening = literal(f"<parameter={key}>\n")
        rule = f"({opening} {_value_rule(branch.of(key), schema, rules)})"
        return rule if key in branch.required else f"{rule}?"

    options = []
    for branch in schema.branches(schema.root):
        if unknown := branch.keywords & {"minProperties", "maxProperties", "enum", "const"}:
            raise UserError(f"This model's tool calls cannot be held to `{min(unknown)}`.")
        keys = [key for key in branch.keys if schema.branches(branch.of(key))]
        options.append(" ".join(parameter(key, branch) for key in keys) or '""')
    return any_of(options)


def _value_rule(declared: Subschema, schema: Schema, rules: Rules) -> str:
    """Returns the grammar of one value and its closing tag."""
    spellings = [
        name for name, value in _PYTHON_CONSTANTS.items() if schema.accepts(declared, value)
    ]
    options, other_types = [], set()
    for branch in schema.branches(declared):
        if branch.listed is not None:
            values = (value for value in branch.listed if schema.accepts(declared, value))
            spellings += map(_spelling, values)
            continue
        other_types |= branch.types - {"string"}
        if "string" in branch.types:
            text = " & ".join([*branch.text_patterns(), without(f"</parameter>{_NEXT_TAG}")])
            options.append(rules.shortest(f"{rules.terminal(text)} {_END}"))
    options += [f"{literal(spelling)} {_END}" for spelling in spellings]
    if other_types:
        options.append(f"{schema.rule(declared, other_types)} {_END}")
    return any_of(options)


def _spelling(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


PARAMETER_TAGS = Form(
    (OPEN, CLOSE),
    _parse,
    close=CLOSE,
    probe_pattern=rf"<parameter={PROBE_KEY}>\n{PROBE_VALUE}\n</parameter>\n",
    arguments_rule=_arguments_rule,
)
