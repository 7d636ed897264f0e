"""A diagnosis in words, as a table, and in its run's folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxagents.runs.storage import in_bucket
from jaxagents.support.files import write_text
from jaxagents.support.hub import read_json
from jaxagents.support.progress import say
from jaxagents.support.secrets import masked
from jaxagents.types.errors import UserError

if TYPE_CHECKING:
    from jaxagents.runs.folder import RunFolder

FILE, _FORMAT = "diagnosis.json", 1
_MEASURES = ("influence", "headroom", "contribution")
_NEGLIGIBLE = 0.05


def verdict(row: Mapping[str, Any]) -> str:
    """Empty for a role that has learned, or that can."""

    def bounds(name: str) -> tuple[float, float]:
        return row[name] - row[f"{name}_ci"], row[name] + row[f"{name}_ci"]

    if row["tasks"] < 2:
        return "Too few tasks were free of outages to tell."
    said = []
    if row["contribution"] is not None:
        low, high = bounds("contribution")
        if low > 0:
            return ""  # Once it has learned, its replies need no longer vary.
        said.append("Training made it worse." if high < 0 else "It has learned nothing that shows.")
    if not row["varied"]:
        said += ["It always gives the same reply, so nothing can be compared."] * row["trained"]
    elif row["influence"] is None:
        said.append("It has no influence, as all of a task's episodes have the same outcome.")
    elif bounds("influence")[1] < _NEGLIGIBLE:
        said.append("It has no influence: what it says does not change the outcome.")
    elif bounds("influence")[0] <= 0:
        said.append("Its influence cannot be told from none with so few tasks.")
    return " ".join(said)


def as_table(diagnosis: Mapping[str, Any]) -> list[list[str]]:
    def cell(row: Mapping[str, Any], name: str) -> str:
        return "" if row[name] is None else f"{row[name]:.3f} ± {row[f'{name}_ci']:.3f}"

    return [
        ["Role", *map(str.capitalize, _MEASURES), "Verdict"],
        *(
            [
                row["role"] + " (frozen)" * (not row["trained"]),
                *(cell(row, name) for name in _MEASURES),
                row["verdict"],
            ]
            for row in diagnosis["roles"]
        ),
    ]


def caption(diagnosis: Mapping[str, Any]) -> str:
    kind = "training tasks" if diagnosis["training_questions"] else "tasks"
    lost = diagnosis.get("excluded")
    outages = f", without {lost} episodes that were lost to outages" if lost else ""
    return (
        f"Step {diagnosis['step']}, on {diagnosis['tasks']} {kind} of "
        f"{', '.join(diagnosis['data'])}, where the score is {diagnosis['score']:.3f}{outages}."
    )


def keep(diagnosis: Mapping[str, Any], folder: "RunFolder") -> None:
    if in_bucket(folder.location):
        say("A run in a bucket does not keep its diagnosis.")
        return
    try:
        write_text(folder.path / FILE, json.dumps({"format": _FORMAT, **masked(diagnosis)}))
    except (OSError, UserError) as error:
        say(f"The diagnosis is not kept. {error}")


def kept(path: Path) -> dict[str, Any] | None:
    """A damaged one counts as none, as it can be made again."""
    try:
        diagnosis = read_json(path / FILE)
    except UserError:
        return None
    return diagnosis if diagnosis.get("format") == _FORMAT else None
