"""Puts a diagnosis into words and into a table, and keeps it in its run's folder."""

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
_TELLS_NOTHING = 0.8
"""An influence is unknown if its interval covers this much of a share's range, 0 to 1."""


def verdict(row: Mapping[str, Any]) -> str:
    """Returns what a role's measures mean, in a sentence or two."""
    if sentences := concerns(row):
        return " ".join(sentences)
    if row["contribution"] is not None:
        return "It has learned: the team scores lower without its training."
    if row["trained"]:
        return "It can learn: what it says changes the outcome."
    if row["varied"]:
        return "It is frozen, and what it says changes the outcome."
    return "It is frozen, and always gives the same reply."


def concerns(row: Mapping[str, Any]) -> list[str]:
    """Returns a sentence for each reason to doubt a role. A healthy role has none."""
    if row["tasks"] < 2:
        return ["Too few tasks were free of outages to tell."]
    sentences = []
    if row["contribution"] is not None:
        low, high = _bounds(row, "contribution")
        if low > 0:
            return []  # Once it has learned, its replies need no longer vary.
        sentences.append(
            "Training made it worse." if high < 0 else "It has learned nothing that shows."
        )
    if not row["varied"]:
        if row["trained"]:
            sentences.append("It always gives the same reply, so nothing can be compared.")
    elif row["influence"] is None:
        sentences.append("It has no influence, as all of a task's episodes have the same outcome.")
    elif _bounds(row, "influence")[1] < _NEGLIGIBLE:
        sentences.append("It has no influence: what it says does not change the outcome.")
    elif _bounds(row, "influence")[0] <= 0:
        sentences.append("Its influence cannot be told from none with so few tasks.")
    return sentences


def _bounds(row: Mapping[str, Any], measure: str) -> tuple[float, float]:
    return row[measure] - row[f"{measure}_ci"], row[measure] + row[f"{measure}_ci"]


def as_table(diagnosis: Mapping[str, Any]) -> list[list[str]]:
    """Returns headings, then a line of text for each role."""
    lines = [["Role", *map(str.capitalize, _MEASURES), "Verdict"]]
    for row in diagnosis["roles"]:
        role = row["role"] if row["trained"] else f"{row['role']} (frozen)"
        lines.append([role, *(_cell(row, measure) for measure in _MEASURES), verdict(row)])
    return lines


def _cell(row: Mapping[str, Any], measure: str) -> str:
    if row[measure] is None:
        return "not measured" if measure == "contribution" else "unknown"
    if measure == "influence":  # It is a share, though noise can put its estimate outside 0 to 1.
        low, high = (min(max(bound, 0), 1) for bound in _bounds(row, measure))
        if high - low >= _TELLS_NOTHING:
            return "unknown"
        if row[measure] > 1:
            return f"at least {low:.3f}"
        if row[measure] < 0:
            return f"at most {high:.3f}"
    return f"{row[measure]:z.3f} ± {row[f'{measure}_ci']:.3f}"


def caption(diagnosis: Mapping[str, Any]) -> str:
    """Returns the sentence that says what was diagnosed."""
    kind = "training tasks" if diagnosis["training_questions"] else "tasks"
    lost = diagnosis.get("excluded")
    outages = f", without {lost} episodes that were lost to outages" if lost else ""
    return (
        f"Step {diagnosis['step']}, on {diagnosis['tasks']} {kind} of "
        f"{', '.join(diagnosis['data'])}, where the score is {diagnosis['score']:.3f}{outages}."
    )


def keep_diagnosis(diagnosis: Mapping[str, Any], folder: "RunFolder") -> None:
    """Writes a diagnosis into its run's folder, for the report. A failure stops nothing."""
    if in_bucket(folder.location):
        say("A run in a bucket does not keep its diagnosis.")
        return
    try:
        write_text(folder.path / FILE, json.dumps({"format": _FORMAT, **masked(diagnosis)}))
    except (OSError, UserError) as error:
        say(f"The diagnosis is not kept. {error}")


def kept(path: Path) -> dict[str, Any] | None:
    """Returns a run's kept diagnosis. A damaged one counts as none, as it can be made again."""
    try:
        diagnosis = read_json(path / FILE)
    except UserError:
        return None
    return diagnosis if diagnosis.get("format") == _FORMAT else None
