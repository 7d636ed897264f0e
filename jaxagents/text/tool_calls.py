"""How each family writes a tool call: read from a reply, and as a grammar that forces one."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

Tools = Mapping[str, Mapping[str, Any]]
"""By name, the JSON schema of each one's arguments."""
Found = Iterator[tuple[Any, Any]]
"""Each call's name and arguments."""
Spell = Callable[[str], str]
"""From a marker to the grammar's term for it, as it may be a control token."""

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_MISTRAL, _ARGS, _CALL_ID, _PYTHON = "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>"
MARKERS = (OPEN, CLOSE, _MISTRAL, _ARGS, _CALL_ID, _PYTHON)


class Form(NamedTuple):
    start: str
    """A pattern for where a reply's calls begin."""
    read: Callable[[str, Tools], Found]
    rule: Callable[[str, Mapping[str, Any], Spell], str]
    """One call of a tool, in llguidance's Lark."""
    write: Callable[[str, Mapping[str, Any]], str]
    close: str = ""


def form_of(template: str) -> Form:
    """A template that has no form of its own is taught the first."""
    if "<function=" in template:
        return Form(OPEN, _read_tags, _tags_rule, _as_tags, CLOSE)
    if _MISTRAL in template:
        own = (_args_rule, _as_args) if _ARGS in template else (_list_rule, _as_list)
        return Form(re.escape(_MISTRAL), _read_mistral, *own)
    if '"parameters": ' in template and OPEN not in template:
        return Form(
            rf'^\s*({re.escape(_PYTHON)}|\{{\s*"(name|type)")', _read_bare, _bare_rule, _as_bare
        )
    return Form(OPEN, _read_blocks, _block_rule, as_block, CLOSE)


def read_calls(form: Form, text: str, tools: Tools) -> tuple[str, list[tuple[str, dict]]]:
    """The text before the calls, and the calls. A malformed one is a `ValueError`."""
    if not (found := re.search(form.start, text)):
        return text, []
    try:
        calls = list(form.read(text[found.start() :], tools))
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("it lacks a name or arguments") from error
    for name, arguments in calls or [(None, None)]:
        if not (isinstance(name, str) and name in tools):
            raise ValueError(f"there is no tool {str(name)[:40]!r}")
        if not isinstance(arguments, dict):
            raise ValueError("its arguments are no JSON object")
    return text[: found.start()], calls


def as_block(name: str, arguments: Any) -> str:
    call = _json({"name": name, "arguments": arguments})
    return f"{OPEN}\n{call}\n{CLOSE}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_bare(name: str, arguments: Any) -> str:
    return _json({"name": name, "parameters": arguments})


def _as_list(name: str, arguments: Any) -> str:
    return f"{_MISTRAL} {_json([{'name': name, 'arguments': arguments}])}"


def _as_args(name: str, arguments: Any) -> str:
    return f"{_MISTRAL}{name}{_ARGS}{_json(arguments)}"


def _as_tags(name: str, arguments: Any) -> str:
    values = {
        key: value if isinstance(value, str) else _json(value) for key, value in arguments.items()
    }
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"{OPEN}\n<function={name}>\n{tags}</function>\n{CLOSE}"


def _blocks(text: str) -> list[str]:
    """Models often end their turn in place of closing the last one."""
    return re.findall(f"{OPEN}(.*?)(?:{CLOSE}\\s*(?={OPEN})|{CLOSE}(?!.*{CLOSE})|\\Z)", text, re.S)


def _named(call: Mapping[str, Any]) -> tuple[Any, Any]:
    arguments = call.get("arguments", call.get("parameters", {}))
    return call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments


def _read_blocks(text: str, tools: Tools) -> Found:
    return (_named(json.loads(block)) for block in _blocks(text))


def _read_bare(text: str, tools: Tools) -> Found:
    rest = text.strip().removeprefix(_PYTHON).strip()
    while rest:
        call, end = json.JSONDecoder().raw_decode(rest)
        yield _named(call)
        rest = rest[end:].lstrip("; \n")


def _read_mistral(text: str, tools: Tools) -> Found:
    for part in text.split(_MISTRAL)[1:]:
        if part.lstrip().startswith("["):
            yield from map(_named, json.loads(part))
        else:
            name, _, arguments = part.partition(_ARGS)
            yield name.partition(_CALL_ID)[0].strip(), json.loads(arguments)


def _read_tags(text: str, tools: Tools) -> Found:
    for block in _blocks(text):
        if not (call := re.fullmatch(r"\s*<function=(.*?)>(.*)</function>\s*", block, re.S)):
            raise ValueError("it has no whole <function> tag")
        known = tools.get(call[1], {}).get("properties", {})
        pairs = re.findall(r"<parameter=(.*?)>\n?(.*?)\n?</parameter>", call[2], re.S)
        if len(pairs) != call[2].count("<parameter="):
            raise ValueError("a <parameter> tag is not closed")
        yield call[1], {key: _typed(value, known.get(key, {})) for key, value in pairs}


def _types(schema: Mapping[str, Any]) -> set[str]:
    own = schema.get("type", ())
    others = (name for option in schema.get("anyOf", ()) for name in _types(option))
    return {*([own] if isinstance(own, str) else own), *others}


def _typed(value: str, schema: Mapping[str, Any]) -> Any:
    """Text stands bare between tags, and templates write other values as Python or JSON does."""
    types, word = (
        _types(schema),
        {"True": "true", "False": "false", "None": "null"}.get(value, value),
    )
    if "string" not in types or (word == "null" and "null" in types):
        with suppress(ValueError):
            return json.loads(word)
    return value


def json_rule(schema: Mapping[str, Any]) -> str:
    """With no free white space, in which a small model could spend its whole reply."""
    spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return f"%json {json.dumps({**_closed(schema), 'x-guidance': spacing})}"


def _closed(schema: Any, names: bool = False) -> Any:
    """An object that lists its properties gets no others, unless it says so."""
    if isinstance(schema, list):
        return list(map(_closed, schema))
    if not isinstance(schema, Mapping):
        return schema
    inner = {
        key: value
        if key in ("const", "enum") and not names
        else _closed(value, not names and key in ("properties", "$defs", "definitions"))
        for key, value in schema.items()
    }
    return {"additionalProperties": False} | inner if "properties" in inner and not names else inner


def _object(name: str, key: str, schema: Mapping[str, Any]) -> str:
    opening = f'{{"name": {json.dumps(name)}, "{key}": '
    return f'{json.dumps(opening)} {json_rule(schema)} "}}"'


def _block_rule(name: str, schema: Mapping[str, Any], spell: Spell) -> str:
    return f'{spell(OPEN)} "\\n" {_object(name, "arguments", schema)} "\\n" {spell(CLOSE)}'


def _bare_rule(name: str, schema: Mapping[str, Any], spell: Spell) -> str:
    return _object(name, "parameters", schema)


def _list_rule(name: str, schema: Mapping[str, Any], spell: Spell) -> str:
    return f'{spell(_MISTRAL)} " "? "[" {_object(name, "arguments", schema)} "]"'


def _args_rule(name: str, schema: Mapping[str, Any], spell: Spell) -> str:
    return f"{spell(_MISTRAL)} {json.dumps(name)} {spell(_ARGS)} {json_rule(schema)}"


def _tags_rule(name: str, schema: Mapping[str, Any], spell: Spell) -> str:
    shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}

    def parameter(key: str, own: Mapping[str, Any]) -> str:
        if "string" not in _types(own):
            value = f'{json_rule({**own, **shared})} "\\n</parameter>\\n"'
        elif options := own.get("enum"):
            value = f'({" | ".join(json.dumps(str(one)) for one in options)}) "\\n</parameter>\\n"'
        else:
            value = r"/([^<]|<[^\/]|<\/[^p])*\n<\/parameter>\n/"
        optional = "?" * (key not in schema.get("required", ()))
        opening = json.dumps(f"<parameter={key}>\n")
        return f"({opening} {value}){optional}"

    parameters: Sequence[str] = [parameter(*pair) for pair in schema.get("properties", {}).items()]
    opening = json.dumps(f"\n<function={name}>\n")
    return f'{spell(OPEN)} {opening} {" ".join(parameters)} "</function>\\n" {spell(CLOSE)}'
