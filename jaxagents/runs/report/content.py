"""Collects the data of a page, for one run or for a comparison. `page.js` lays it out."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxagents.config.overrides import flatten
from jaxagents.config.schema import defaults
from jaxagents.runs import diagnosis
from jaxagents.runs.comparison import tables
from jaxagents.runs.comparison.arms import Arms, compare, measure_of
from jaxagents.runs.formats import read_trees
from jaxagents.runs.logs.reader import LoggedRun, known
from jaxagents.runs.logs.signs import Lines, warnings_so_far
from jaxagents.runs.report import curves
from jaxagents.runs.report.collapse import warnings_of
from jaxagents.support.files import read_lines

_MOST_SAVED_STEPS = 16
_TREE_BYTES = 12 << 20
"""About how much of a page may be trees."""
_NEGLIGIBLE_COMPILING = 0.02
"""A step counts as one that compiled if more than this share of its time went to that."""


def of_run(run: LoggedRun) -> dict[str, Any]:
    """Returns the data of a run's page."""
    path = run.path.resolve()
    # Every arm of a comparison has a `seed-0`, so that name alone would not tell them apart.
    is_seed = re.fullmatch(r"seed[-_]?\d+", path.name)
    trees = _trees(run.files("episodes"))
    diagnosed = diagnosis.kept(run.path)
    # Compiling would dwarf every other time, so it is shown apart, and its steps are gaps.
    steady = [{"step": line["step"]} if _compiled(line) else line for line in run.metrics]
    metric_curves = {}
    for name in dict.fromkeys(name for line in run.metrics for name in line if name != "step"):
        lines = steady if name.startswith("time/") and name != "time/compile" else run.metrics
        metric_curves[name] = curves.metric_curve(lines, name, len(lines))
    return {
        "title": f"{path.parent.name}/{path.name}" if is_seed else path.name,
        "config": run.config,
        "settings": _differing_settings({"Value": run.config, "Default": defaults()}),
        "steps": len(run.metrics),
        "seconds": run.total("time/step"),
        "unfinished": run.unfinished,
        "compiling": {
            "seconds": run.compile_seconds,
            "wasLogged": run.logged_compiling,
            "steps": [line["step"] for line in run.metrics if _compiled(line)],
        },
        "tokens": run.total("tokens"),
        "warnings": _warnings(run),
        "edits": run.edits,
        "curves": metric_curves,
        "warmStart": curves.warm_start_curves(read_lines(run.path / "warm_start.jsonl")),
        "idle": _idle_time(steady),
        "scores": _scores(run),
        "diagnosis": diagnosed and [diagnosis.caption(diagnosed), diagnosis.as_table(diagnosed)],
        "trees": trees,
        "totals": {line["step"]: line for line in run.metrics if line["step"] in trees},
        "ends": _first_and_latest_trees(run),
    }


def of_arms(arms: Arms, links: Sequence[str], reach: float | None = None) -> dict[str, Any]:
    """Returns the data of a comparison's page. `links` lead to the runs' pages, arm by arm."""
    rows = compare(arms, reach)
    measures = {measure_of(row["sets"]) for row in rows if row["sets"]}
    runs = [(arm, run) for arm in arms for run in arms[arm]]
    warnings = [
        f"{arm}, seed {run.config['seed']}: {text}" for arm, run in runs for text in _warnings(run)
    ]
    return {
        "title": " vs ".join(arms),
        "verdicts": tables.verdicts_of(rows),
        "table": tables.as_table(rows),
        "caption": tables.caption(rows),
        "measure": measures.pop() if len(measures) == 1 else "",
        "runs": tables.runs_as_table(rows),
        "links": links,
        "settings": _differing_settings({arm: arms[arm][0].config | {"seed": 0} for arm in arms}),
        "warnings": warnings + tables.notes_on(rows),
        "edits": sorted({step for _, run in runs for step in run.edits}),
        "arms": [
            {
                "name": row["arm"] if row["finished"] else f"{row['arm']} (unfinished)",
                "score": curves.pooled_score(arms[row["arm"]]),
                "reward": curves.pooled_reward(arms[row["arm"]]),
            }
            for row in rows
        ],
    }


def _compiled(line: Mapping[str, Any]) -> bool:
    """Returns whether a step spent time on compiling. If that was not logged, step 1 did."""
    if line.get("time/compile") is None:
        return line["step"] == 1
    return line["time/compile"] > _NEGLIGIBLE_COMPILING * line["time/step"]


def _idle_time(metrics: Lines) -> list[dict[str, Any]]:
    """Returns the idle seconds of the sampler and the learner by cause, and their steps' time."""
    sides = []
    for side in ("sampler", "learner"):
        prefix = f"time/{side}_idle/"
        names = dict.fromkeys(name for line in metrics for name in line if name.startswith(prefix))
        # Steps that logged no idle time would dilute the shares.
        lines = [line for line in metrics if any(known([line], name) for name in names)]
        if seconds := sum(known(lines, "time/step")):
            causes = {name.removeprefix(prefix): sum(known(lines, name)) for name in names}
            sides.append({"side": side, "steps": len(lines), "seconds": seconds, "causes": causes})
    return sides


def _warnings(run: LoggedRun) -> list[str]:
    texts = [*warnings_so_far(run, len(run.metrics)).values(), *warnings_of(run.metrics)]
    if run.edits:
        steps = ", ".join(map(str, run.edits))
        texts.append(f"The team's or the reward's code was edited before step {steps}.")
    for name in dict.fromkeys(line["dataset"] for line in run.evals if line["seen"]):
        texts.append(f"{name} is made wholly of training questions, so its score is not held out.")
    unchecked = (line for line in run.evals if line["left_out"] is None)
    for name in dict.fromkeys(line["dataset"] for line in unchecked):
        texts.append(f"{name} may hold training questions, as not all of those are still known.")
    return texts


def _scores(run: LoggedRun) -> list[dict[str, Any]]:
    """Returns a series for each evaluation set and each way that it was scored.

    Scores that were taken in two ways do not compare, so no line may join them.
    """
    series = []
    names = [lines[-1]["dataset"] for lines in run.scores.values()]
    for index, (name, lines) in enumerate(zip(names, run.scores.values(), strict=True)):
        last = lines[-1]
        notes = ["training questions"] if last["seen"] else []
        if names.count(name) > 1:
            notes.append(f"scoring {names[: index + 1].count(name)} of {names.count(name)}")
        has_gain = lines[0]["step"] == 0 and last.get("gain") is not None
        series.append(
            {
                "name": f"{name} ({', '.join(notes)})" if notes else name,
                "latest": last,
                "points": curves.score_curve(lines),
                "gain": (last["gain"], curves.Z_95 * last["gain_se"]) if has_gain else None,
            }
        )
    return series


def _first_and_latest_trees(run: LoggedRun) -> dict[str, Any]:
    """Returns the trees of two evaluations, the number of questions, and whether scores compare."""
    files = run.files("eval_episodes")
    steps = curves.spread(list(files), 2)
    last = max(files, default=0)
    scored = [{line["step"]: line for line in lines} for lines in run.latest_scores.values()]
    latest = [lines for lines in scored if last in lines]
    ways = {lines[last]["way"] for lines in latest}
    saved = _trees({step: files[step] for step in steps})
    return {
        # A step that was scored again also keeps the trees that it had.
        "trees": {
            step: [tree for tree in trees if tree.get("way") in ways] or trees
            for step, trees in saved.items()
        },
        "questions": sum(lines[last]["n"] for lines in latest),
        "alike": all(step in lines for lines in latest for step in steps),
    }


def _trees(files: dict[int, Path]) -> dict[int, list[dict]]:
    """Returns the trees of evenly spread steps. Fewer steps are shown if their trees are large."""
    largest = max((file.stat().st_size for file in files.values()), default=0)
    count = min(max(_TREE_BYTES // (largest + 1), 2), _MOST_SAVED_STEPS)
    return {step: read_trees(files[step]) for step in curves.spread(list(files), count)}


def _differing_settings(configs: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """Returns a table with a column for each config, and a row for each key that they differ in."""

    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    columns = [dict(flatten(config)) for config in configs.values()]
    keys = dict.fromkeys(key for column in columns for key in column)
    rows = ([key, *(text(column.get(key, "")) for column in columns)] for key in keys)
    return [["Key", *configs], *(row for row in rows if len(set(row[1:])) > 1)]
