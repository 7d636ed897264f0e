"""A run folder is data. It runs code or reaches a server only for the user who set that up."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxagents.config.functions import IN_MEMORY
from jaxagents.config.overrides import flatten, holds_function
from jaxagents.config.recipes import shipped_name
from jaxagents.config.roles import ENDPOINT
from jaxagents.runs.paths import relative_to
from jaxagents.support.files import write_text
from jaxagents.support.hub import read_json
from jaxagents.types.errors import UserError

_SHIPPED = re.compile(
    r"jaxagents\.teams[\w.]+:(\w+_team|\w+_reward|retrieve_then_answer|searching_agent)"
    r"|jaxagents\.teams\.warm_starts:(reading|using_tools|writing_choices)"
    r"|jaxagents\.demo\.warm_starts\.\w+:\w*demonstrations"
    r"|jaxagents\.demo\.worlds\.errands:(master|rival|town|craft|pet)"
    r"|jaxagents\.demo\.worlds\.(diary:reader|survey:survey)_(team|reward)"
    r"|jaxagents\.demo\.warm_starts\.agents:(reading|surveying)"
)
_LOCAL_TOOLS = ("think", "search", "python")
_ONLY_TO_TRAIN = re.compile(
    r"warm_start|loss|optimizer|data\.weights|teacher|branching|credit|roles\..*\.credit"
)

Risk = tuple[str, str]
"""This is a key, and the code, server or environment variable that it names."""


def risks(config: Mapping[str, Any]) -> list[Risk]:
    """Returns all that a stored config names and that needs trust."""

    def is_foreign(code: str) -> bool:
        return not (_SHIPPED.fullmatch(code) or code.startswith(f"{IN_MEMORY}:"))

    flat = dict(flatten(config))
    named = [(k, v) for k, v in flat.items() if holds_function(k, v) and ":" in v and is_foreign(v)]
    named += [("tools", t) for t in config["tools"] if t not in _LOCAL_TOOLS and is_foreign(t)]
    reach = r"tool_options\.(wikipedia|web_search|read_page)\.(url|allow_private)"
    named += [
        (key, str(value)) for key, value in flat.items() if re.fullmatch(reach, key) and value
    ]
    for name, settings in {"": {}, **config["roles"]}.items():
        if (role := config["role"] | settings)["weights"] == ENDPOINT:
            for key in filter(role.get, ("url", "key_variable")):
                named.append(
                    (f"roles.{name}.{key}" if key in settings else f"role.{key}", role[key])
                )
    if str(config["team"]).startswith("jaxagents.environments."):  # Its options name code.
        named += [
            (key, str(flat[key])) for key in flat if re.match(r"(eval\.)?team_options\.", key)
        ]
    if "://" in str(flat["data.corpus"]):
        named.append(("data.corpus", flat["data.corpus"]))
    recipe = config["teacher"]["recipe"]
    if recipe and not re.fullmatch(r"\w+(:\w+)?", shipped_name(recipe)):
        named.append(("teacher.recipe", recipe))
    return named


def remember(run_id: str, config: Mapping[str, Any], run: Path) -> None:
    """Notes, outside the run folder, that this user trains the run with these settings."""
    # Code inside the folder would come back with it, whoever had changed it meanwhile.
    moving = [risk for risk in risks(relative_to(config, run)) if not risk[1].startswith("./")]
    note = {"location": os.path.abspath(run), "risks": sorted({*risks(config), *moving})}
    with suppress(UserError):  # With no home to write in, later commands ask for --trust.
        write_text(_note_of(run_id), json.dumps(note))


def origin_of(run_id: str | None) -> Path | None:
    """Returns where this user last trained the run."""
    location = _read(run_id).get("location")
    return Path(location) if location else None


def refuse_untrusted(
    run_id: str | None, config: Mapping[str, Any], run: Path, given: Collection[str], training: bool
) -> None:
    """Refuses risks that this user has not trained with, unless their keys are `given` anew."""
    known = set(map(tuple, _read(run_id).get("risks", ())))
    strange = [
        f"{key} is {value!r}"
        for (key, value), moved in zip(risks(config), risks(relative_to(config, run)), strict=True)
        if not (key in given or known & {(key, value), moved})
        and (training or not _ONLY_TO_TRAIN.match(key))
    ]
    if strange:
        raise UserError(
            "This run would run code or reach a server that you have not trained it with here: "
            f"{'; '.join(dict.fromkeys(strange))}. If you trust that, pass --trust (trust=True)."
        )


def _read(run_id: str | None) -> dict[str, Any]:
    with suppress(UserError):
        return read_json(_note_of(run_id)) if run_id else {}
    return {}


def _note_of(run_id: str) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    digest = hashlib.sha256(str(run_id).encode()).hexdigest()[:32]
    return state / "jaxagents/runs" / f"{digest}.json"
