"""Lays recipes and overrides over the defaults, and checks each value against the schema."""

import ast
import re
from collections.abc import Iterator, Mapping
from numbers import Real
from os import PathLike, fspath
from typing import Any

from jaxagents.config.keys import Key
from jaxagents.config.schema import (
    DATA,
    FUNCTION,
    KEYS,
    PATH,
    defaults,
    find_key,
    has_trait,
    is_option,
)
from jaxagents.support.garbage import safe_parsing
from jaxagents.types.errors import UserError, unknown

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_FUNCTION_NAME = re.compile(r"(?!hf:|tfds:)(.+\.py|[\w.]+|<in memory>):[\w.<>]+")


def flatten(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each dotted name with its value. An option's value stays whole, even a dict."""
    for name, value in section.items():
        if isinstance(value, Mapping) and not is_option(f"{prefix}{name}"):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def with_defaults(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the defaults with each layer on top. A layer's keys may be nested or dotted."""
    config = defaults()
    for layer in layers:
        values = dict(flatten(layer))
        _drop_options_of_replaced_rules(config, values)
        for name, value in values.items():
            converted = _converted(name, value)
            *path, last = name.split(".")
            section = config
            for step in path:
                section = section.setdefault(step, {})
            section[last] = converted
    return config


def _drop_options_of_replaced_rules(config: dict[str, Any], layer: Mapping[str, Any]) -> None:
    for name in (name.removesuffix(".rule") for name in KEYS if name.endswith(".rule")):
        if layer.get(f"{name}.rule", config[name]["rule"]) != config[name]["rule"]:
            config[name]["options"] = {}
    for name, role in config["roles"].items():
        if layer.get(f"roles.{name}.credit", role.get("credit")) != role.get("credit"):
            role.pop("credit_options", None)


def check_values(config: Mapping[str, Any]) -> None:
    """Refuses values that are out of range, before anything slow has started."""
    for name, value in flatten(config):
        if not (is_option(name) or holds_function(name, value) or has_trait(name, PATH)):
            _key(name).check(name, value)
    if not config["lora"]["targets"]:
        raise UserError("lora.targets must name at least one matrix.")
    if config["warm_start"]["steps"] and not config["warm_start"]["source"]:
        raise UserError("warm_start.steps is set, so warm_start.source must name demonstrations.")
    if config["role"]["weights"] == "adapter":
        raise UserError("Give roles their own adapters by name, with roles.NAME.weights=adapter.")
    for name, role in config["roles"].items():
        if role.get("weights") == "adapter" and not config["lora"]["rank"]:
            raise UserError(f"roles.{name}.weights is adapter, so lora.rank must be above zero.")


def holds_function(name: str, value: Any) -> bool:
    """Returns whether a key's value is a function, or the name of one."""
    if is_option(name) or not has_trait(name, FUNCTION):
        return False
    if not has_trait(name, DATA):
        return True
    return bool(_FUNCTION_NAME.fullmatch(value)) if isinstance(value, str) else callable(value)


def parse_flags(texts: Mapping[str, str]) -> dict[str, Any]:
    """Returns the value that each `--config.KEY=TEXT` stands for."""
    return {name: _parse(name, text) for name, text in texts.items()}


def _parse(name: str, text: str) -> Any:
    if is_option(name):
        return _literal(text)
    key = _key(name)
    is_list = key.python_type is list or (names_data(name) and text.startswith("["))
    if holds_function(name, text) or key.is_automatic(text):
        return text
    if not is_list:
        return text if key.python_type is str else _literal(text)
    value = _literal(text)
    if isinstance(value, str):
        return _items(value)
    return [value] if isinstance(value, Real) else value


def _literal(text: str) -> Any:
    try:
        with safe_parsing():
            return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        bracketed = text.startswith("[") and text.endswith("]")
        return _items(text) if bracketed else _WORDS.get(text.lower(), text)


def _items(text: str) -> list[str]:
    items = text.removeprefix("[").removesuffix("]").split(",")
    return [item.strip() for item in items if item.strip()]


def names_data(name: str) -> bool:
    """Returns whether a key names tasks or passages, or holds them as a list."""
    return has_trait(name, PATH | DATA) and not has_trait(name, FUNCTION)


def _key(name: str) -> Key:
    """Returns the schema's entry, and refuses a name that it lacks."""
    if (key := find_key(name)) and key.python_type is not dict:
        return key
    if key:
        raise UserError(f"{name} is a section of options. Set each one, as in {name}.OPTION.")
    known = [other for other in KEYS if "NAME" not in other]
    if name.startswith("roles."):
        role = name.split(".")[1]
        last_parts = (other.rpartition(".")[2] for other in KEYS if other.startswith("role"))
        known = [f"roles.{role}.{last}" for last in last_parts]
    raise unknown("config key", name, known)


def _converted(name: str, value: Any) -> Any:
    if isinstance(value, PathLike):
        value = fspath(value)
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        value = list(value)
    if is_option(name):
        return value
    key = _key(name)
    if names_data(name) and isinstance(value, list):
        return [fspath(item) if isinstance(item, PathLike) else item for item in value]
    if holds_function(name, value) and (callable(value) or isinstance(value, str)):
        return value
    if holds_function(name, value):
        raise UserError(f"{name} must be a function or its name, not {repr(value)[:60]}.")
    return key.converted(name, value)
