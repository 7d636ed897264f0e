"""Turns the rows of a comparison into tables and sentences."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxagents.runs.comparison.arms import UNFINISHED, listed, measure_of


def verdicts_of(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns each distinct verdict of `compare`'s rows, with those on unfinished arms last."""
    return list(dict.fromkeys(row["verdict"] for row in sorted(rows, key=_is_unranked)))


def _is_unranked(row: Mapping[str, Any]) -> bool:
    return row["score"] is None


def notes_on(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns a sentence for each arm that was scored in another way than the first."""
    return [
        f"The scores of {row['arm']} and {rows[0]['arm']} are not compared: {row['not_compared']}."
        for row in rows
        if row["not_compared"] not in (None, UNFINISHED)
    ]


def caption(rows: Sequence[Mapping[str, Any]]) -> str:
    """Returns the sentences that explain `as_table`: what the scores and the intervals are."""
    arms_by_measure: dict[str, list[str]] = {}
    for row in rows:
        if row["sets"]:
            arms_by_measure.setdefault(measure_of(row["sets"]), []).append(row["arm"])
    sentences = []
    for measure, names in arms_by_measure.items():
        whose = f" of {listed(names)}" if len(arms_by_measure) > 1 else ""
        sentences.append(f"The score{whose} is {measure}, at the last step.")
    sentences.append(
        "Figures are means over seeds, ± is Student's 95% interval, and differences are paired by "
        "seed. Training seconds leave out compiling."
    )
    if _has_curves(rows):
        sentences.append(
            f"The area is the mean score over the first {rows[0]['area_tokens']:,.0f} tokens, with "
            "straight lines between evaluations."
        )
    else:
        sentences.append("To compare how fast the arms learn, set eval.every.")
    if any(row["compile_is_estimate"] for row in rows):
        sentences.append(
            "A run that did not log its compiling has an estimate, marked ~: the time of step 1 "
            "beyond that of the median step."
        )
    return " ".join(sentences)


def _has_curves(rows: Sequence[Mapping[str, Any]]) -> bool:
    return any(row["area"] is not None for row in rows)


_SPEED_COLUMNS = {
    "area": ("Area", "{:z.3f}"),
    "area_versus_first": ("Area against the first", "{:+z.3f}"),
    "tokens_to_reach": ("Tokens to reach {reach:.3f}", "{:,.0f}"),
}
_COLUMNS = {
    "start": ("Start", "{:z.3f}"),
    "score": ("Score", "{:z.3f}"),
    "gain": ("Gain", "{:+z.3f}"),
    "versus_first": ("Against the first", "{:+z.3f}"),
    **_SPEED_COLUMNS,
    "excluded": ("Episodes lost", "{:,.0f}"),
    "tokens": ("Tokens", "{:,.0f}"),
    "training_seconds": ("Training seconds", "{:,.1f}"),
    "compile_seconds": ("Compiling seconds", "{:,.1f}"),
    "peak_gb": ("Peak GB", "{:.1f}"),
}


def as_table(rows: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """Returns headings, then a line of text for each arm."""

    def cell(row: Mapping[str, Any], column: str) -> str:
        if row[column] is None:
            if column == "tokens_to_reach" and row["seeds_that_reach"] is not None:
                return f"reached by {row['seeds_that_reach']} of {row['seeds']}"
            return "unfinished" if column == "score" and not row["finished"] else ""
        form, half = _COLUMNS[column][1], row.get(f"{column}_ci")
        text = form.format(row[column])
        if column.endswith("seconds") and row["compile_is_estimate"]:
            return f"~{text}"
        if half is not None and column == "tokens_to_reach":
            return f"{text} ± {half:,.0f}"
        return f"{text} ± {half:.3f}" if half is not None and ".3f" in form else text

    columns = [name for name in _COLUMNS if name not in _SPEED_COLUMNS or _has_curves(rows)]
    headings = [_COLUMNS[name][0].format(reach=rows[0]["reach"]) for name in columns]
    lines = [[row["arm"], str(row["seeds"]), *(cell(row, c) for c in columns)] for row in rows]
    return [["Arm", "Seeds", *headings], *lines]


def runs_as_table(rows: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """Returns headings, then a line of text for each seed of each arm."""
    lines = [["Arm", "Seed", "Score", "Folder"]]
    for row in rows:
        for run, score in zip(row["runs"], row["scores"], strict=True):
            text = "no evaluation" if score is None else f"{score:z.3f}"
            if run["unfinished"]:
                text = f"unfinished, at {run['unfinished']}"
            lines.append([row["arm"], str(run["seed"]), text, run["path"]])
    return lines
