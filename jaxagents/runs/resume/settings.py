"""Finds the config that a command trains with, in a folder that may already hold a run.

A shipped recipe may change between releases, so a run that it began keeps its stored config. Any
run keeps the settings whose loss would delete checkpoints or reveal a secret.
"""

import os
import uuid
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxagents.config.functions import IN_MEMORY
from jaxagents.config.overrides import flatten, names_data
from jaxagents.config.recipes import Recipe, build_config, shipped_name, written_in
from jaxagents.config.schema import default_of, defaults
from jaxagents.data.ranges import without_range
from jaxagents.runs import migration
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.paths import path_keys
from jaxagents.runs.stored_config import as_stored, differences, essence
from jaxagents.support.progress import say
from jaxagents.support.secrets import without_secrets
from jaxagents.types.errors import UserError

_RETENTION = ("checkpoint.every", "checkpoint.keep")


def settings_to_train(
    folder: RunFolder,
    recipe: Recipe,
    overrides: Mapping[str, Any] | None = None,
    trusted: bool = False,
) -> tuple[ConfigDict, dict[str, Any]]:
    """Returns the config to train with, and the header that `config.json` stores beside it.

    The header has the run's `id`, the shipped `recipe` that began it, the retention that its recipe
    asks for, and the `superseded` values that a migration has replaced.
    """
    written, name = written_in(recipe), shipped_name(recipe)
    config = build_config(written, overrides)
    retention = _retention_in(written)
    if not folder.has_trained():
        header: dict[str, Any] = {"superseded": {}, "recipe": name, "id": uuid.uuid4().hex}
        return config, header | {"recipe_retention": retention}
    stored, asked = folder.stored(), as_stored(config)
    if name and migration.began_with(stored, name, asked):
        config = _stored_config(stored, overrides, name, config)
        retention = stored["recipe_retention"]
    else:
        overridden = written_in(overrides or {})
        kept = _kept_retention(stored, retention, overridden)
        if "redact" not in overridden:
            kept["redact"] = list(dict.fromkeys([*stored["config"]["redact"], *config.redact]))
        config = build_config(config, kept)
    config = without_superseded(_with_vanished_paths(config, stored["config"]), stored)
    if not trusted:  # Whatever was taken from the folder, and not from the command, needs trust.
        taken = differences(asked, config, exactly=True)
        folder.refuse_untrusted(config, written_in(config).keys() - taken.keys(), training=True)
    header = {key: stored[key] for key in ("superseded", "recipe")}
    return config, header | {"id": stored["id"] or uuid.uuid4().hex, "recipe_retention": retention}


def _stored_config(
    stored: Mapping[str, Any], overrides: Mapping[str, Any] | None, name: str, today: ConfigDict
) -> ConfigDict:
    """Returns the stored config with a command's overrides, and says where `today` differs."""
    config = build_config(stored["config"], overrides)
    for key, value in flatten(config.to_dict()):
        if names_data(key) and value == IN_MEMORY:
            raise UserError(f"The run's {key} was a list in memory. Pass it again.")
    if changed := differences(as_stored(config), today):
        kept = (f"{key} is {ours!r}, not {other!r}" for key, (ours, other) in changed.items())
        say(f"The run keeps its own values where today's {name} differs: {'; '.join(kept)}.")
    return config


def _retention_in(written: Mapping[str, Any]) -> dict[str, int]:
    """Returns the retention that a recipe asks for. `written` has its values by dotted key."""
    asked = {key: int(written[key]) for key in _RETENTION if key in written}
    # A recipe that builds on a whole config has every key, whether its author set it or not.
    if written.keys() >= dict(flatten(defaults())).keys():
        return {key: value for key, value in asked.items() if value != default_of(key)}
    return asked


def _kept_retention(
    stored: Mapping[str, Any], recipe: Mapping[str, int], overridden: Collection[str]
) -> dict[str, Any]:
    """Returns the stored retention, less what this command sets anew.

    A command sets a key by an override, or by a `recipe` whose value has been edited since the run
    last started.
    """
    values, kept = dict(flatten(stored["config"])), {}
    before = migration.recipe_retention(stored, recipe)
    for key in _RETENTION:
        was_edited = key in recipe and recipe[key] != before.get(key)
        if key in overridden or was_edited:
            continue
        kept[key] = values[key]
        if values[key] != recipe.get(key, default_of(key)):
            say(f"The run keeps {key}={values[key]}. To change it, pass --config.{key}.")
    return kept


def without_superseded(config: ConfigDict, stored: Mapping[str, Any]) -> ConfigDict:
    """Returns the config without the values that the run's migration has replaced or dropped.

    The run's first command may still give them.
    """
    given, old = dict(flatten(as_stored(config))), without_secrets(stored["superseded"])
    again = [key for key in old if key in given and essence(key, given) == essence(key, old)]
    if not again:
        return config
    say(f"The run goes on with what it has stored for {', '.join(again)}.")
    values = {key: value for key, value in flatten(config.to_dict()) if key not in again}
    values |= {key: value for key, value in flatten(stored["config"]) if key in again}
    return build_config(values)


def _with_vanished_paths(config: ConfigDict, stored: Mapping[str, Any]) -> ConfigDict:
    """Returns the config with the stored name of each file that it names and that is gone.

    A run needs neither its model's folder nor its teacher's again. But a relative name is stored as
    a path only while the file exists, so without this the setting would seem to have changed.
    """
    before, now = dict(flatten(stored)), dict(flatten(config.to_dict()))
    named = (key for key in path_keys(config) if now[key] and isinstance(now[key], str))
    gone = (key for key in named if not os.path.exists(without_range(now[key])[0]))
    same = {key: before[key] for key in gone if os.path.abspath(now[key]) == before.get(key)}
    return build_config(config, same) if same else config
