"""Finds the files that a stored config names. Those of the run's project move with it."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from jaxagents.config.overrides import holds_function
from jaxagents.config.recipes import written_in
from jaxagents.config.roles import own_models
from jaxagents.config.schema import KEYS, PATH, has_trait, is_option
from jaxagents.data.ranges import without_range


def path_keys(config: Mapping[str, Any]) -> list[str]:
    """Returns the keys of a config that may name a file or a folder of data or weights."""
    values = written_in(config)
    keys = [key for key in KEYS if has_trait(key, PATH) and not holds_function(key, values[key])]
    return keys + [f"roles.{name}.model" for name in own_models(config)]


def relative_to(config: Mapping[str, Any], run: Path) -> dict[str, Any]:
    """Returns a config whose paths inside the run's project are relative to the run.

    A project is the working folder, or the folder up to two levels above the run.
    """
    projects = [
        (start, project)
        for start in _names_of(run)
        for project in (*start.parents[:2], Path.cwd())
        if project != project.parent and start.is_relative_to(project)
    ]

    def relative(name: str) -> str:
        for start, project in projects:
            if Path(name).is_relative_to(project):
                path = os.path.relpath(name, start)
                return path if path.startswith("../") else f"./{path}"
        return name

    return _with_paths(config, relative, path_keys(config))


def found_from(config: Mapping[str, Any], run: Path, origin: Path | None) -> dict[str, Any]:
    """Returns a stored config with absolute paths.

    A run that has moved without its project finds the files from its `origin`, where it trained.
    """
    starts = (*_names_of(run), *_names_of(origin or run))

    def absolute(name: str) -> str:
        if not name.startswith(("./", "../")):
            return name
        paths = [os.path.abspath(start / name) for start in starts]
        return next((p for p in paths if os.path.exists(without_range(p)[0])), paths[0])

    return _with_paths(config, absolute, path_keys(config))


def _names_of(run: Path) -> tuple[Path, Path]:
    """Returns a run's path with and without links, as one may lead from the project to it."""
    return Path(os.path.abspath(run)), run.resolve()


def _with_paths(
    value: Any, change: Callable[[str], str], paths: Collection[str], key: str = ""
) -> Any:
    if is_option(key):
        return value
    if isinstance(value, Mapping):
        return {
            n: _with_paths(item, change, paths, f"{key}.{n}" if key else n)
            for n, item in value.items()
        }
    if isinstance(value, list):
        return [_with_paths(item, change, paths, key) for item in value]
    if key in paths:
        return change(value)
    if key == "tools" or holds_function(key, value):
        file, _, name = value.rpartition(":")
        return f"{change(file)}:{name}" if file.endswith(".py") else value
    return value
