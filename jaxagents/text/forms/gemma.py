"""Thoughts and tool calls as Gemma 4 writes them: `call:atlas{city:<|"|>Lima<|"|>,zoom:3}`.

Arguments nest as JSON does, but keys are bare and sorted, and text stands unescaped between two
of a special token.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from jaxagents.text.forms.form import PROBE_KEY, PROBE_VALUE, Form, ParsedCall, Tools, leading_json
from jaxagents.text.lark import Rules, any_of, literal, regex, without
from jaxagents.text.schemas import Branch, Schema, Subschema
from jaxagents.text.thoughts import ThoughtTags
from jaxagents.types.errors import UserError

_OPEN, _CLOSE, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_QUOTED = re.escape(_QUOTE)
# The template writes null as Python does.
_SCALAR = r"(?:true|false|null|None|-?\d[\d.eE+-]*)(?=\s*[,}\]])"
_NAME = re.compile(r"\s*call:([^{]*)(?=\{)")
# A key may hold a colon. Only one that a value follows ends it.
_KEY = rf"(?:{_QUOTED})?(?P<key>(?:(?!{_QUOTED}).)*?)(?:{_QUOTED})?\s*:"
_MEMBER = re.compile(rf"{_KEY}(?=\s*(?:{_QUOTED}|[\[{{]|{_SCALAR}))", re.S)


def _parse(text: str, tools: Tools) -> Iterator[ParsedCall]:
    while _OPEN in text:
        text = text.partition(_OPEN)[2]
        if not (name := _NAME.match(text)):
            raise ValueError("it does not begin with `call:`, a name and `{`")
        arguments, text = _leading_value(text[name.end() :])
        if text.strip() and not text.lstrip().startswith(_CLOSE):
            raise ValueError(f"its arguments are not followed by {_CLOSE}")
        yield ParsedCall(name[1].strip(), arguments)


def _leading_value(text: str) -> tuple[Any, str]:
    """Returns the value that `text` begins with, and the text after it."""
    text = text.lstrip()
    if text.startswith(_QUOTE):
        string, closed, rest = text.removeprefix(_QUOTE).partition(_QUOTE)
        if not closed:
            raise ValueError(f"a text is not closed by {_QUOTE}")
        return string, rest
    if re.match(_SCALAR, text):
        return (None, text.removeprefix("None")) if text.startswith("None") else leading_json(text)
    if not text.startswith(("{", "[")):
        raise ValueError(f"it has no value at {text[:20]!r}")
    is_object = text.startswith("{")
    closing, text = "}" if is_object else "]", text[1:].lstrip()
    keys, values = [], []
    while not text.startswith(closing):
        if is_object:
            if not (member := _MEMBER.match(text)):
                raise ValueError(f"it has no key and value at {text[:20]!r}")
            keys.append(member["key"])
            text = text[member.end() :]
        value, text = _leading_value(text)
        values.append(value)
        if not text.lstrip().startswith((",", closing)):
            raise ValueError(f"a value is not followed by `,` or `{closing}`")
        text = text.lstrip().removeprefix(",").lstrip()
    return dict(zip(keys, values, strict=True)) if is_object else values, text[1:]


def _arguments_rule(schema: Schema, rules: Rules) -> str:
    return _value_rule(schema.root, schema, rules)


def _value_rule(declared: Subschema, schema: Schema, rules: Rules) -> str:
    """Returns the name of the rule for a valid value. Through a `$ref`, it may hold itself."""

    def define() -> str:
        options, quote = [], rules.exactly(_QUOTE)
        scalar_types: set[str] = set()
        for branch in schema.branches(declared):
            if branch.listed is not None:
                valid = (value for value in branch.listed if schema.accepts(declared, value))
                options += [_constant_rule(value, rules) for value in valid]
                continue
            scalar_types |= branch.types & {"number", "integer", "boolean"}
            if "null" in branch.types:
                options.append(_constant_rule(None, rules))
            if "string" in branch.types:
                text = rules.terminal(" & ".join([*branch.text_patterns(), without(_QUOTED)]))
                options.append(f"{quote} {text} {quote}")
            if "array" in branch.types:
                options.append(_array_rule(branch, schema, rules))
            if "object" in branch.types:
                options.append(_object_rule(branch, schema, rules))
        if scalar_types:
            options.append(schema.rule(declared, scalar_types))
        return any_of(options)

    return rules.named(json.dumps([schema.root, declared]), define)


def _constant_rule(value: Any, rules: Rules) -> str:
    if isinstance(value, str):
        return f"{rules.exactly(_QUOTE)} {literal(value)} {rules.exactly(_QUOTE)}"
    if isinstance(value, list):
        items = ' "," '.join(_constant_rule(item, rules) for item in value)
        return f'"[" {items} "]"'
    if isinstance(value, dict):
        keys = sorted(value, key=str.lower)
        members = ' "," '.join(
            f"{literal(k + ':')} {_constant_rule(value[k], rules)}" for k in keys
        )
        return f'"{{" {members} "}}"'
    return '("None" | "null")' if value is None else literal(json.dumps(value))


def _array_rule(branch: Branch, schema: Schema, rules: Rules) -> str:
    fewest = max(branch.values_of("minItems"), default=0)
    most = min(branch.values_of("maxItems"), default=None)
    # From this index on, all items have one schema. The first stands apart as it has no comma.
    alike = max([1, *map(len, branch.values_of("prefixItems"))])
    items = ""
    for index in reversed(range(alike + 1)):
        if (most is not None and index >= most) or not schema.branches(branch.item(index)):
            items = ""
            continue
        comma = '"," ' if index else ""
        items = f"({comma}{_value_rule(branch.item(index), schema, rules)} {items})"
        if index == alike:
            items += f"{{{max(fewest - alike, 0)},{'' if most is None else most - alike}}}"
        elif index >= fewest:
            items += "?"
    return f'"[" {items} "]"'


def _object_rule(branch: Branch, schema: Schema, rules: Rules) -> str:
    if unknown := branch.keywords & {"minProperties", "maxProperties", "patternProperties"}:
        raise UserError(f"This model's tool calls cannot be held to `{min(unknown)}`.")
    if not (branch.keys or "properties" in branch.keywords) and schema.branches(branch.of("")):
        any_key = regex(r"[\p{L}\p{N}_]([\p{L}\p{N}_ .-]*[\p{L}\p{N}_])?:")
        member = f"{any_key} {_value_rule(branch.of(''), schema, rules)}"
        return f'"{{" ({member} ("," {member})*)? "}}"'
    # Going backwards, `members` matches the keys from this one on, and `later` the same after a
    # comma.
    members, later = '""', ""
    for key in sorted(branch.keys, key=str.lower, reverse=True):
        if not schema.branches(branch.of(key)):
            continue
        member = f"{literal(key + ':')} {_value_rule(branch.of(key), schema, rules)}"
        if key in branch.required:
            members, later = f"{member} {later}", f'"," {member} {later}'
        else:
            members, later = f"{member} {later} | {members}", f'("," {member})? {later}'
    return f'"{{" ({members}) "}}"'


GEMMA_THOUGHT = ThoughtTags("<|channel>thought", "<channel|>", padding="\n")
GEMMA = Form(
    (_OPEN, _CLOSE, _QUOTE),
    _parse,
    close=_CLOSE,
    stop="<|tool_response>",
    probe_pattern=re.escape(f"{{{PROBE_KEY}:{_QUOTE}{PROBE_VALUE}{_QUOTE}}}"),
    arguments_rule=_arguments_rule,
)
