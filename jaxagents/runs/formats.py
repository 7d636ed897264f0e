"""Reads what a run folder stores. It needs no JAX, so that a report can use it too."""

from pathlib import Path
from typing import Any

from jaxagents.runs import migration
from jaxagents.support.files import read_lines
from jaxagents.support.hub import read_json
from jaxagents.types.errors import UserError


def read_stored(file: Path, location: object) -> dict[str, Any]:
    stored = read_json(file)
    if not (isinstance(stored, dict) and {"format", "config"} <= stored.keys()):
        raise UserError(f"{location} is not a run folder: it has no config.json of a run.")
    if stored["format"] not in range(1, migration.FORMAT + 1):
        raise UserError(
            f"{location} has format {stored['format']}, and this release reads formats up to "
            f"{migration.FORMAT}. Upgrade jaxagents."
        )
    return migration.updated_stored(stored)


def read_trees(file: Path) -> list[dict[str, Any]]:
    return list(map(migration.updated_tree, read_lines(file)))
