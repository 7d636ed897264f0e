"""Where the library keeps what it can rebuild: compiled programs, warm starts and indexes."""

import os
from pathlib import Path


def cache_folder(kind: str) -> Path:
    """A folder under `$JAXAGENTS_CACHE`, by default `~/.cache/jaxagents`. Safe to delete."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("JAXAGENTS_CACHE") or user_cache / "jaxagents") / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder
