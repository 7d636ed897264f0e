"""Finds the secrets that a config holds or declares, and those in its environment."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from jaxagents.config.overrides import flatten
from jaxagents.support.secrets import HIDDEN, distinctive, secrets_in
from jaxagents.types.errors import UserError

_WORKING_FOLDERS = ("PWD", "OLDPWD")
"""These are a shell's own variables, which are named like a password."""
_SHORTEST_DECLARED = 4


def secrets_of(config: Mapping[str, Any]) -> set[str]:
    """Returns the secrets to mask wherever they occur while this config is in use."""
    settings = dict(flatten(config))
    environment = {name: os.environ[name] for name in os.environ if name not in _WORKING_FOLDERS}
    for key, variable in settings.items():
        if key.endswith(".key_variable") and isinstance(variable, str):
            environment[f"{key}.api_key"] = os.environ.get(variable, "").strip()
    declared = {text for name in _declared(settings) for text in _values_of(name, settings)}
    found = distinctive(secrets_in([settings, environment]))
    return found | {text for text in declared if len(text) >= _SHORTEST_DECLARED}


def refuse_unknown_secrets(config: Mapping[str, Any]) -> None:
    """Refuses a name in `redact` that stands for nothing, as a typo there would leak a key."""
    settings = dict(flatten(config))
    for name in settings["redact"]:
        if not isinstance(name, str) or not (name in settings or name in os.environ):
            raise UserError(
                "Each entry of `redact` must be a config key, such as team_options.licence, or "
                f"an environment variable that is set. Entry {settings['redact'].index(name) + 1} "
                "is neither. Set it, or change `redact`."
            )


def _declared(settings: Mapping[str, Any]) -> list[str]:
    """Returns the names in `redact`, of a config that may not have been checked yet."""
    names = settings.get("redact")
    return list(map(str, names)) if isinstance(names, list | tuple) else []


def _values_of(name: str, settings: Mapping[str, Any]) -> Iterator[str]:
    def texts(value: Any) -> Iterator[str]:
        if isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                yield from texts(item)
        elif type(value) in (str, int) and value != HIDDEN:
            yield str(value).strip()

    return texts(settings.get(name, os.environ.get(name)))
