"""Writes a config as a run folder stores it, and finds where a later command's differs."""

import json
import os
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from ml_collections import ConfigDict

from jaxagents.config.credentials import secrets_of
from jaxagents.config.functions import IN_MEMORY, reference_to
from jaxagents.config.overrides import flatten, holds_function, with_defaults
from jaxagents.config.schema import is_option
from jaxagents.data.ranges import without_range
from jaxagents.runs.paths import path_keys
from jaxagents.support.describe import describe
from jaxagents.support.secrets import HIDDEN, could_be, without_secrets


def _as_json(config: ConfigDict) -> Mapping[str, Any]:
    paths = path_keys(config)

    def plain(key: str, value: Any) -> Any:
        if is_option(key):
            return value if _is_json(value) else f"{IN_MEMORY}:{describe(value)}"
        if key in paths:
            return _source(value)
        if key == "tools":
            return [reference_to(tool) for tool in value]
        return reference_to(value) if holds_function(key, value) else value

    return with_defaults({key: plain(key, value) for key, value in flatten(config.to_dict())})


def as_stored(config: ConfigDict) -> Mapping[str, Any]:
    """Returns the config as JSON holds it: functions and data by name, and no secret."""
    return hiding_secrets(_as_json(config), config)


def hiding_secrets(values: Mapping[str, Any], config: ConfigDict) -> Mapping[str, Any]:
    """Returns a config's JSON `values` without their own secrets, or those that `config` knows."""
    known = secrets_of(config.to_dict())

    def hidden(key: str, value: Any) -> Any:
        if key in config.redact:
            return HIDDEN
        # A password that is also the name of a folder or a rule must not spoil those settings.
        may_quote_a_secret = is_option(key) or key.endswith((".system", ".url"))
        return without_secrets(value, known if may_quote_a_secret else (), key)

    def of_section(section: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        return {
            name: of_section(value, f"{prefix}{name}.")
            if isinstance(value, Mapping) and not is_option(prefix + name)
            else hidden(prefix + name, value)
            for name, value in section.items()
        }

    return of_section(values, "")


def _source(value: Any) -> Any:
    """Returns how a run folder names data, so that it is found from any working folder."""
    if isinstance(value, list):
        names_only = all(isinstance(item, str) for item in value)
        return [_source(item) for item in value] if names_only else IN_MEMORY
    return os.path.abspath(value) if value and Path(without_range(value)[0]).exists() else value


def _is_json(value: Any) -> bool:
    try:
        return json.loads(json.dumps(value)) == value
    except (TypeError, ValueError):
        return False


def differences(
    stored: Mapping[str, Any], config: ConfigDict, exactly: bool = False
) -> dict[str, tuple[Any, Any]]:
    """Returns each key that differs, with its stored value and its value in `config`."""
    before = dict(flatten(hiding_secrets(stored, config)))
    now = dict(flatten(as_stored(config)))
    return {
        key: (before.get(key), now.get(key))
        for key in sorted(before.keys() | now.keys())
        if not could_be(essence(key, before), essence(key, now))
        or (exactly and before.get(key) != now.get(key))
    }


def essence(key: str, config: Mapping[str, Any]) -> Any:
    """Returns the part of a key's value that counts. A function's file may have moved."""
    value: Any = config.get(key)
    if key == "tools":
        return [PurePath(tool).name for tool in value]
    return PurePath(value).name if value and holds_function(key, value) else value
