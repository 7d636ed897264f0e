"""Finds a recipe by name or path, and builds its config."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from os import PathLike, fspath
from pathlib import Path
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from jaxagents.config.credentials import secrets_of
from jaxagents.config.functions import import_file
from jaxagents.config.overrides import check_values, flatten, with_defaults
from jaxagents.config.schema import is_option
from jaxagents.support.secrets import remember
from jaxagents.types.errors import UserError, unknown

Recipe: TypeAlias = str | PathLike | ConfigDict | Mapping[str, Any]

_FOLDER = Path(str(files("jaxagents.configs")))


class Preset(str):
    """Marks a shipped recipe's choice for its own data. On other data it may go unused."""


def build_config(recipe: Recipe, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Returns a checked, locked config: the defaults, then the recipe, then `overrides`."""
    layers = written_in(recipe), written_in(overrides or {})
    remember(secrets_of(layers[0] | layers[1]))  # First, as an error may quote a value.
    values = with_defaults(*layers)
    check_values(values)
    return _as_config(values).lock()


def written_in(recipe: Recipe) -> dict[str, Any]:
    """Returns the values that a recipe itself sets, by dotted key."""
    if isinstance(recipe, str | PathLike):
        recipe = _read_recipe(fspath(recipe))
    return dict(flatten(plain(recipe)))


def _as_config(section: Mapping[str, Any], prefix: str = "") -> ConfigDict:
    """Returns nested dicts as a ConfigDict. An option's value stays as it is, even a dict."""
    config = ConfigDict(type_safe=False, convert_dict=False)
    for name, value in section.items():
        is_section = isinstance(value, Mapping) and not is_option(prefix + name)
        config[name] = _as_config(value, f"{prefix}{name}.") if is_section else value
    return config


def plain(section: Any) -> Any:
    """Returns a config, or a part of one, with each ConfigDict as a dict."""
    if isinstance(section, ConfigDict | Mapping):
        return {key: plain(value) for key, value in section.items()}
    return section


def names_recipe(recipe: str) -> bool:
    """Returns whether a name or a path is that of a recipe."""
    return _locate(recipe)[0].is_file()


def shipped_name(recipe: Recipe) -> str:
    """Returns a shipped recipe's name and size, or nothing for a user's own file or dict."""
    if not isinstance(recipe, str) or recipe.rsplit(":", 1)[0].endswith(".py"):
        return ""
    return recipe.removesuffix(":paper")


def _locate(recipe: str) -> tuple[Path, str]:
    """Returns a recipe's file, and the size after its colon."""
    has_size = ":" in recipe and not recipe.endswith(".py")
    name, size = recipe.rsplit(":", 1) if has_size else (recipe, "")
    return Path(name) if name.endswith(".py") else _FOLDER / f"{name}.py", size


def _read_recipe(recipe: str) -> Any:
    path, size = _locate(recipe)
    if path.parent == _FOLDER and not path.is_file():
        raise unknown("recipe", path.stem, (file.stem for file in _FOLDER.glob("[!_]*.py")))
    module = import_file(path)
    if not hasattr(module, "get_config"):
        raise UserError(
            f"The recipe {path} has no get_config function. Add one that returns the config."
        )
    return module.get_config(size) if size else module.get_config()


def sized(size: str, common: Mapping[str, Any], **sizes: Sequence[Mapping[str, Any]]) -> ConfigDict:
    """Returns one size of a recipe: what all its sizes share, then the layers of that size."""
    if size not in sizes:
        raise unknown("recipe size", size, sizes)
    return build_config(with_defaults(common, *sizes[size]))
