"""A config as a run folder stores it, and how a later command's may differ from it."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from ml_collections import ConfigDict

from jaxagents.config.credentials import secrets_of
from jaxagents.config.defaults import SOURCES
from jaxagents.config.functions import IN_MEMORY, reference_to
from jaxagents.config.overrides import flatten, holds_function, is_open, with_defaults
from jaxagents.config.recipes import build_config
from jaxagents.data.ranges import without_range
from jaxagents.rollout.tools import describe
from jaxagents.runs.paths import path_keys
from jaxagents.support.progress import say
from jaxagents.support.secrets import HIDDEN, could_be, without_secrets
from jaxagents.types.errors import UserError

# These change how long, where or how fast a run goes, but not what it is. Training data may move,
# as it is compared by content.
_MAY_CHANGE = (
    *("steps", "data.train", "data.eval", "data.eval_limit", "model.remat", "learner.pack_tokens"),
    *("rollout.tool_timeout", "rollout.max_excluded", "eval", "checkpoint", "log", "mesh"),
    *("sampler", "model.fused_attention", "rollout.overlap", "token_budget", "backend"),
    "redact",
)


def _as_json(config: ConfigDict) -> Mapping[str, Any]:
    paths = path_keys(config)

    def plain(key: str, value: Any) -> Any:
        if is_open(key):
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
        may_quote_a_secret = is_open(key) or key.endswith((".system", ".url"))
        return without_secrets(value, known if may_quote_a_secret else (), key)

    def of_section(section: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        return {
            name: of_section(value, f"{prefix}{name}.")
            if isinstance(value, Mapping) and not is_open(prefix + name)
            else hidden(prefix + name, value)
            for name, value in section.items()
        }

    return of_section(values, "")


def _source(value: Any) -> Any:
    """How a run folder names data, so that it is found from any working folder."""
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
    """Each key that differs, with its stored value and its value in `config`."""
    before = dict(flatten(hiding_secrets(stored, config)))
    now = dict(flatten(as_stored(config)))
    return {
        key: (before.get(key), now.get(key))
        for key in sorted(before.keys() | now.keys())
        if not could_be(_essence(key, before), _essence(key, now))
        or (exactly and before.get(key) != now.get(key))
    }


def _essence(key: str, config: Mapping[str, Any]) -> Any:
    """A function is the same whichever folder its file has moved to."""
    value: Any = config.get(key)
    if key == "tools":
        return [PurePath(tool).name for tool in value]
    return PurePath(value).name if value and holds_function(key, value) else value


def without_superseded(config: ConfigDict, stored: Mapping[str, Any]) -> ConfigDict:
    """A run's first command may give values that its migration has replaced or dropped."""
    given, old = dict(flatten(as_stored(config))), without_secrets(stored["superseded"])
    again = [key for key in old if key in given and _essence(key, given) == _essence(key, old)]
    if not again:
        return config
    say(f"The run goes on with what it has stored for {', '.join(again)}.")
    own = {key: value for key, value in flatten(config.to_dict()) if key not in again}
    return build_config(
        own | {key: value for key, value in flatten(stored["config"]) if key in again}
    )


def with_vanished_paths(config: ConfigDict, stored: Mapping[str, Any]) -> ConfigDict:
    """Returns the config with the stored name of each file that it names and that is gone.

    A run needs neither its model's folder nor its teacher's again. But a relative name is stored as
    a path only while the file exists, so without this the setting would seem to have changed.
    """
    before, now = dict(flatten(stored)), dict(flatten(config.to_dict()))
    named = (key for key in path_keys(config) if now[key] and isinstance(now[key], str))
    gone = (key for key in named if not os.path.exists(without_range(now[key])[0]))
    same = {key: before[key] for key in gone if os.path.abspath(now[key]) == before.get(key)}
    return build_config(config, same) if same else config


def may_change(key: str) -> bool:
    listed = key in _MAY_CHANGE or key.partition(".")[0] in _MAY_CHANGE
    return listed or bool(re.fullmatch(r"role(s\..+)?\.(url|key_variable|request_fields)", key))


def resumed_config(
    stored: Mapping[str, Any], overrides: Mapping[str, Any] | None, name: str, today: ConfigDict
) -> ConfigDict:
    """The stored config with a command's overrides. It says where `today` would have differed."""
    config = build_config(stored["config"], overrides)
    for key, value in flatten(config.to_dict()):
        if key in SOURCES and value == IN_MEMORY:
            raise UserError(f"The run's {key} was a list in memory. Pass it again.")
    if changed := differences(as_stored(config), today):
        kept = (f"{key} is {own!r}, not {other!r}" for key, (own, other) in changed.items())
        say(f"The run keeps its own values where today's {name} differs: {'; '.join(kept)}.")
    return config
