"""Reads what a run folder stores. It needs no JAX, so that a report can use it too."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxagents.runs import migration
from jaxagents.runs.backups import backup_of
from jaxagents.runs.paths import found_from
from jaxagents.runs.trust import origin_of
from jaxagents.support.files import read_lines
from jaxagents.support.hub import read_json
from jaxagents.types.errors import UserError


def read_stored(file: Path, location: object) -> dict[str, Any]:
    """Returns a `config.json` in today's format, with absolute paths."""
    stored = {}
    with suppress(UserError):
        stored = read_json(file)
    if not (isinstance(stored, dict) and {"format", "config"} <= stored.keys()):
        if backup_of(file).exists():
            raise UserError(
                f"{location}/config.json is missing or damaged. "
                "Copy backup/config.json.bak over it."
            )
        raise UserError(f"{location} is not a run folder: it has no sound config.json of a run.")
    if stored["format"] not in range(1, migration.FORMAT + 1):
        raise UserError(
            f"{location} has format {stored['format']}, and this release reads formats up to "
            f"{migration.FORMAT}. Upgrade jaxagents."
        )
    stored = migration.updated_stored(stored, file.parent)
    return stored | {"config": found_from(stored["config"], file.parent, origin_of(stored["id"]))}


def read_trees(file: Path) -> list[dict[str, Any]]:
    """Returns the trees of one of a run's episode logs, in today's format."""
    run = file.parent.parent
    if not migration.is_due(run):
        return read_lines(file)
    secrets = migration.stored_secrets(run)
    return [migration.updated_tree(tree, secrets) for tree in read_lines(file)]
