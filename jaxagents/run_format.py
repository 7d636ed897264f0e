"""The version of a run folder. It needs no JAX, so that a report can check it too."""

from pathlib import Path
from typing import Any

from jaxagents.errors import UserError
from jaxagents.hub import read_json

FORMAT = 1


def read_stored(file: Path, location: object) -> dict[str, Any]:
    stored = read_json(file)
    if not (isinstance(stored, dict) and {"format", "config"} <= stored.keys()):
        raise UserError(f"{location} is not a run folder: it has no config.json of a run.")
    if stored["format"] != FORMAT:
        raise UserError(
            f"{location} has format {stored['format']}, and this release reads format "
            f"{FORMAT}. Upgrade jaxagents."
        )
    return stored
