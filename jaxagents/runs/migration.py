"""Brings what earlier releases stored up to date. No other code knows of an earlier format.

Each function leaves what is up to date as it is. So a folder reads the same before, during and
after its rewriting, and one that cannot be written to is read without it.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxagents.config.defaults import defaults
from jaxagents.config.overrides import holds_function
from jaxagents.support.files import read_lines, write_lines, write_text
from jaxagents.support.hub import read_json
from jaxagents.support.prefixes import shared_prefixes
from jaxagents.types.errors import UserError

FORMAT = 2

MOVED = {
    "jaxagents.tasks.worlds.errands": "jaxagents.demo.worlds.errands",
    "jaxagents.teams.collab.warm_start": "jaxagents.demo.warm_starts.collab",
    "jaxagents.teams.flow_warm_start": "jaxagents.demo.warm_starts.flow",
    "jaxagents.teams.loop_warm_start": "jaxagents.demo.warm_starts.loop",
    "jaxagents.teams.reader_warm_start": "jaxagents.demo.warm_starts.reader",
    "jaxagents.teams.search_warm_start": "jaxagents.demo.warm_starts.search",
}
"""Where a `module` or a `module:name` that a stored config may name is today."""


def updated_stored(stored: dict[str, Any]) -> dict[str, Any]:
    """The content of a `config.json`. A key that the run lacks gets its default.

    Format 1 did not record the recipe, and None says that it is unknown.
    """
    config = _filled(defaults(), _with_moves(stored["config"]))
    if stored["format"] == 1:
        config["data"]["encoder"] = _with_kind(config["data"]["encoder"])
    return {"recipe": None, **stored, "format": FORMAT, "config": config}


def _with_kind(encoder: str) -> str:
    """Format 1 took a local encoder for E5 by the name of its folder, or of its hub snapshot."""
    if not (encoder and (folder := Path(encoder).expanduser()).is_dir()):
        return encoder
    repository = folder.parent.parent.name if folder.parent.name == "snapshots" else ""
    words = re.split("[^a-z0-9]+", f"{folder.absolute().name} {repository}".lower())
    return f"{'e5' if 'e5' in words else 'plain'}:{encoder}"


def _filled(usual: Mapping[str, Any], section: Mapping[str, Any]) -> dict[str, Any]:
    both = {**usual, **section}
    return {
        name: _filled(usual[name], value) if isinstance(usual.get(name), dict) else value
        for name, value in both.items()
    }


def _with_moves(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {n: _with_moves(item, f"{key}.{n}" if key else n) for n, item in value.items()}
    if key == "tools":
        return list(map(_moved, value))
    return _moved(value) if holds_function(key) else value


def _moved(reference: str) -> str:
    module, _, name = reference.partition(":")
    return MOVED.get(reference, f"{MOVED[module]}:{name}" if module in MOVED else reference)


def began_with(stored: Mapping[str, Any], recipe: str, config: Mapping[str, Any]) -> bool:
    """Whether a run is of the shipped `recipe`, which gives `config` today."""
    if stored["recipe"] is not None:
        return stored["recipe"] == recipe
    return _marks(stored["config"]) == _marks(config)


def _marks(config: Mapping[str, Any]) -> tuple:
    """What told apart the recipes of format 1, and their sizes."""
    rules = {name: role["credit"] for name, role in config["roles"].items() if role.get("credit")}
    options = config["team_options"]
    method = (config["team"], config["reward"], config["credit"]["rule"], rules)
    return method, config["model"]["name"], options.get("hits") == 0, options.get("condense", False)


def updated_tree(tree: dict[str, Any]) -> dict[str, Any]:
    """A line of an episode log. Format 1 held every prompt whole, and tool uses in each episode."""
    if "tools" in tree:
        return tree
    calls = [dict(call) for call in tree["calls"]]
    prompts = [call["prompt"] for call in calls]
    for index, base, length in shared_prefixes(prompts):
        calls[index]["prompt"] = {"base": base, "keep": length, "add": prompts[index][length:]}
    uses: dict[str, int] = {}
    episodes = [
        one | {"tools": [uses.setdefault(json.dumps(use), len(uses)) for use in one["tools"]]}
        for one in tree["episodes"]
    ]
    return tree | {"calls": calls, "tools": list(map(json.loads, uses)), "episodes": episodes}


def is_due(folder: Path) -> bool:
    return read_json(folder / "config.json")["format"] < FORMAT


def rewrite(folder: Path, publish: Callable[[], None]) -> None:
    """Rewrites a run whose lock the caller holds. Until the last write, a kill leaves it to do."""
    for log in (*folder.glob("episodes/[0-9]*.jsonl"), *folder.glob("eval_episodes/[0-9]*.jsonl")):
        with suppress(UserError):  # A damaged log stays as it is, and stops no training.
            write_lines(log, map(updated_tree, read_lines(log)))
    publish()
    stored = updated_stored(read_json(folder / "config.json"))
    write_text(folder / "config.json", json.dumps(stored, indent=2) + "\n")
    publish()
