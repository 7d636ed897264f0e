"""Sets config keys by their dotted names, and refuses those that do not exist."""

import ast
import re
from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from os import PathLike, fspath
from typing import Any

from jaxagents.config.defaults import (
    AUTO,
    AUTOMATIC,
    FUNCTIONS,
    FUNCTIONS_OR_DATA,
    OPEN_SECTIONS,
    ROLE_ONLY,
    SOURCES,
    defaults,
)
from jaxagents.types.errors import UserError, unknown

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def flatten(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, Mapping) and not is_open(f"{prefix}{name}"):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def with_defaults(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults, then each layer on top. A layer's keys may be nested or dotted."""
    config, schema = defaults(), dict(flatten(defaults()))
    for layer in layers:
        _drop_options_of_replaced_rules(config, dict(flatten(layer)))
        for key, value in flatten(layer):
            *path, name = key.split(".")
            section, checked = config, _checked(key, value, schema)
            for step in path:
                section = section.setdefault(step, {})
            section[name] = checked
    return config


def _drop_options_of_replaced_rules(config: dict[str, Any], layer: Mapping[str, Any]) -> None:
    for name in ("credit", "branching", "loss"):
        if layer.get(f"{name}.rule", config[name]["rule"]) != config[name]["rule"]:
            config[name]["options"] = {}
    for name, role in config["roles"].items():
        if layer.get(f"roles.{name}.credit", role.get("credit")) != role.get("credit"):
            role.pop("credit_options", None)


def holds_function(key: str, value: Any) -> bool:
    if key in FUNCTIONS_OR_DATA and isinstance(value, str):
        return bool(re.fullmatch(r"(?!hf:|tfds:)(.+\.py|[\w.]+|<in memory>):[\w.<>]+", value))
    if key in FUNCTIONS_OR_DATA:
        return callable(value)
    return bool(re.fullmatch(FUNCTIONS, key))


def is_open(key: str) -> bool:
    return bool(re.fullmatch(OPEN_SECTIONS, key.rpartition(".")[0]))


def parse_flags(texts: Mapping[str, str]) -> dict[str, Any]:
    """The value that each `--config.KEY=TEXT` stands for."""
    return {key: _parse(key, text) for key, text in texts.items()}


def _parse(key: str, text: str) -> Any:
    default = None if is_open(key) else _default_of(key, dict(flatten(defaults())))
    is_text = isinstance(default, str) and not (key in SOURCES and text.startswith("["))
    if is_text or holds_function(key, text) or _is_automatic(key, text):
        return text
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        bracketed = text.startswith("[") and text.endswith("]")
        value = _items(text) if bracketed else _WORDS.get(text.lower(), text)
    if isinstance(value, str) and (isinstance(default, list) or key in SOURCES):
        return _items(value)
    return [value] if isinstance(default, list) and isinstance(value, Real) else value


def _is_automatic(key: str, value: Any) -> bool:
    return key in AUTOMATIC and isinstance(value, str) and value == AUTO


def _items(text: str) -> list[str]:
    items = text.removeprefix("[").removesuffix("]").split(",")
    return [item.strip() for item in items if item.strip()]


def _default_of(key: str, schema: Mapping[str, Any]) -> Any:
    steps = key.split(".")
    if steps[0] == "roles" and len(steps) > 1:
        own = {**defaults()["role"], **ROLE_ONLY}
        schema = {f"roles.{steps[1]}.{name}": value for name, value in flatten(own)}
    if key not in schema:
        raise unknown("config key", key, schema)
    return AUTOMATIC.get(key, schema[key])


def _checked(key: str, value: Any, schema: Mapping[str, Any]) -> Any:
    if isinstance(value, PathLike):
        value = fspath(value)
    if isinstance(value, tuple):
        value = list(value)
    if is_open(key) or _is_automatic(key, value):
        return value
    default = _default_of(key, schema)
    if key in SOURCES and isinstance(value, list):
        return [fspath(item) if isinstance(item, PathLike) else item for item in value]
    if holds_function(key, value) and (callable(value) or key in FUNCTIONS_OR_DATA):
        return value
    if isinstance(default, bool):
        if value in (True, False):
            return bool(value)
    elif isinstance(default, int | float):
        kind = Integral if isinstance(default, int) else Real
        if isinstance(value, kind) and not isinstance(value, bool):
            return type(default)(value)  # type: ignore[call-overload]
    elif isinstance(value, type(default)):
        return value
    kinds = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    raise UserError(f"{key} must be {kinds.get(type(default), 'a list')}, not {value!r}.")
