"""What the page shows of one run, or of several."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxagents.config.defaults import defaults
from jaxagents.config.overrides import flatten
from jaxagents.runs import comparison, diagnosis
from jaxagents.runs.comparison import Arms
from jaxagents.runs.formats import read_trees
from jaxagents.runs.logged import LoggedRun
from jaxagents.runs.report.collapse import warnings_of
from jaxagents.runs.report.curves import (
    POINTS,
    Point,
    lost_note,
    metric_curve,
    pooled_reward,
    pooled_score,
    spread,
)
from jaxagents.runs.report.idle import compiled, idle_time
from jaxagents.runs.signs import warnings_so_far
from jaxagents.support.files import read_lines

_SAVED_STEPS = 16
_TREE_BYTES = 12 << 20
_Z_95 = 1.96


def of_run(run: LoggedRun) -> dict[str, Any]:
    metrics, path, trees = run.metrics, run.path.resolve(), _trees(run.files("episodes"))
    names = dict.fromkeys(name for line in metrics for name in line if name != "step")
    found = diagnosis.kept(run.path)
    # Compiling would dwarf every other time, so it is shown apart, and its steps are gaps.
    steady = [{"step": line["step"]} if compiled(line) else line for line in metrics]
    curves = {}
    for name in names:
        is_a_phase = name.startswith("time/") and name != "time/compile"
        curves[name] = metric_curve(steady if is_a_phase else metrics, name, len(metrics))
    # Every arm of a comparison has a `seed-0`.
    is_seed = re.fullmatch(r"seed[-_]?\d+", path.name)
    return {
        "title": f"{path.parent.name}/{path.name}" if is_seed else path.name,
        "config": run.config,
        "settings": _against_defaults(run.config),
        "steps": len(metrics),
        "seconds": run.total("time/step"),
        "unfinished": run.unfinished,
        "compiling": {
            "seconds": run.compile_seconds,
            "wasLogged": run.logged_compiling,
            "steps": [line["step"] for line in metrics if compiled(line)],
        },
        "tokens": run.total("tokens"),
        "warnings": _notices(run),
        "edits": run.edits,
        "curves": curves,
        "warmStart": _warm_start(read_lines(run.path / "warm_start.jsonl")),
        "idle": idle_time(steady),
        "scores": _scores(run),
        "diagnosis": found and [diagnosis.caption(found), diagnosis.as_table(found)],
        "trees": trees,
        "totals": {
            line["step"]: {key: line.get(key) for key in ("episodes", "failed")}
            for line in metrics
            if line["step"] in trees
        },
        "ends": _ends(run),
    }


def of_arms(arms: Arms, links: Sequence[str]) -> dict[str, Any]:
    """Returns the data of a comparison's page. `links` lead to the runs' pages, arm by arm."""
    named = [(name, run) for name, same in arms.items() for run in same]
    rows = comparison.compare(arms)
    measures = {comparison.measure_of(row["sets"]) for row in rows if row["sets"]}
    notices = [
        f"{name}, seed {run.config['seed']}: {text}"
        for name, run in named
        for text in _notices(run)
    ]
    return {
        "title": " vs ".join(arms),
        "verdicts": comparison.verdicts_of(rows),
        "table": comparison.as_table(rows),
        "caption": comparison.caption(rows),
        "measure": measures.pop() if len(measures) == 1 else "",
        "runs": comparison.runs_as_table(rows),
        "links": links,
        "settings": _between_arms(arms),
        "warnings": [*notices, *comparison.notes_on(rows)],
        "edits": sorted({step for _, run in named for step in run.edits}),
        "arms": [
            {
                "name": row["arm"] if row["finished"] else f"{row['arm']} (unfinished)",
                "score": pooled_score(runs),
                "reward": pooled_reward(runs),
            }
            for row, runs in zip(rows, arms.values(), strict=True)
        ],
    }


def _warm_start(lines: Sequence[Mapping[str, Any]]) -> dict[str, list[Point]]:
    curves: dict[str, list[Point]] = {}
    for line in lines:
        for name in line.keys() & {"loss", "held_out_loss"}:
            label = f"{line['model']} {name.replace('_out_', '-out ')}".strip()
            curves.setdefault(label, []).append(Point(line["step"], line[name], 0))
    return {label: spread(points, POINTS) for label, points in sorted(curves.items())}


def _notices(run: LoggedRun) -> list[str]:
    found = [*warnings_so_far(run, len(run.metrics)).values(), *warnings_of(run.metrics)]
    if run.edits:
        steps = ", ".join(map(str, run.edits))
        found.append(f"The team's or the reward's code was edited before step {steps}.")
    for name in dict.fromkeys(line["dataset"] for line in run.evals if line.get("seen")):
        found.append(f"{name} is made wholly of training questions, so its score is not held out.")
    for name in dict.fromkeys(x["dataset"] for x in run.evals if x.get("left_out", 0) is None):
        found.append(f"{name} may hold training questions, as not all of those are still known.")
    return found


def _scores(run: LoggedRun) -> list[dict[str, Any]]:
    """A line for each set and each way that it was scored, as no line may join two ways."""
    found, names = [], [lines[-1]["dataset"] for lines in run.scores.values()]
    for index, lines in enumerate(run.scores.values()):
        first, last, name = lines[0], lines[-1], names[index]
        notes = ["training questions"] if last.get("seen") else []
        if names.count(name) > 1:
            notes.append(f"scoring {names[: index + 1].count(name)} of {names.count(name)}")
        has_gain = first["step"] == 0 and last.get("gain") is not None
        found.append(
            {
                "name": f"{name} ({', '.join(notes)})" if notes else name,
                "metric": last["metric"],
                "n": last["n"],
                "sampled": last["sampled"],
                "trimmed": last.get("trimmed"),
                "leftOut": last.get("left_out"),
                "points": [
                    Point(line["step"], line["score"], _Z_95 * line["score_se"], lost_note([line]))
                    for line in spread(lines, POINTS)
                ],
                "gain": (last["gain"], _Z_95 * last["gain_se"]) if has_gain else None,
            }
        )
    return found


def _ends(run: LoggedRun) -> dict[str, Any]:
    """The first and the latest evaluation's trees."""
    files = run.files("eval_episodes")
    steps, last = spread(list(files), 2), max(files, default=0)
    scored = [{line["step"]: line for line in lines} for lines in run.latest_scores.values()]
    latest = [lines for lines in scored if last in lines]
    ways = {lines[last].get("way") for lines in latest}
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
    """Fewer steps are shown if their trees are large."""
    largest = max((file.stat().st_size for file in files.values()), default=0)
    count = int(np.clip(_TREE_BYTES // (largest + 1), 2, _SAVED_STEPS))
    return {step: read_trees(files[step]) for step in spread(list(files), count)}


def _against_defaults(config: Mapping[str, Any]) -> list[list[str]]:
    return _differing(["Value", "Default"], [config, defaults()])


def _between_arms(arms: Arms) -> list[list[str]]:
    return _differing(list(arms), [same[0].config | {"seed": 0} for same in arms.values()])


def _differing(names: Sequence[str], configs: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """Headings, then each key that the configs do not agree on, with its value in each."""

    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    flat = [dict(flatten(config)) for config in configs]
    keys = dict.fromkeys(key for one in flat for key in one)
    rows = ([key, *(text(one.get(key, "")) for one in flat)] for key in keys)
    return [["Key", *names], *(row for row in rows if len(set(row[1:])) > 1)]
