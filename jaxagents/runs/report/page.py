"""The report: one HTML file, with its data, script and style inside it."""

import base64
import hashlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxagents.runs.comparison import Arms, as_table, compare, interval, pool_seeds
from jaxagents.runs.formats import read_trees
from jaxagents.runs.logged import LoggedRun, find_runs
from jaxagents.runs.report.collapse import warnings_of
from jaxagents.support.files import write_text

_HERE = Path(__file__).parent
_POINTS = 250
_SAVED_STEPS = 16
_TREE_BYTES = 12 << 20


def write_report(paths: Sequence[Path], out: Path) -> None:
    write_text(out, render(paths))


def write_comparison(arms: Arms, out: Path) -> None:
    write_text(out, _page(_of_arms(arms)))


def render(paths: Sequence[Path]) -> str:
    runs = find_runs(paths)
    return _page(_of_run(runs[0]) if len(runs) == 1 else _of_arms(pool_seeds(runs)))


def _page(data: dict[str, Any]) -> str:
    script = "".join((_HERE / f"{name}.js").read_text() for name in ("charts", "explorer", "page"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # No text can end the data's element, and the page may run no script but its own.
    embedded = json.dumps(_finite(data), separators=(",", ":")).replace("<", "\\u003c")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
        f"img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'\">"
        '<link rel="icon" href="data:,"><title>jaxagents report</title>'
        f"<style>{(_HERE / 'page.css').read_text()}</style><main></main>"
        f'<script type="application/json" id="data">{embedded}</script>'
        f"<script>{script}</script></html>"
    )


def _of_run(run: LoggedRun) -> dict[str, Any]:
    evaluated = run.files("eval_episodes")
    ends = dict(list(evaluated.items())[:: max(len(evaluated) - 1, 1)])
    return {
        "title": run.path.resolve().name,
        "config": run.config,
        "steps": len(run.metrics),
        "seconds": run.total("time/step"),
        "tokens": run.total("tokens"),
        "warnings": warnings_of(run.metrics),
        "curves": _curves(run.metrics),
        "evals": _spread(run.evals, 4 * _POINTS),
        "trees": _trees(run.files("episodes")),
        "evalTrees": _trees(ends),
    }


def _of_arms(arms: Arms) -> dict[str, Any]:
    runs = [run for same in arms.values() for run in same]
    return {
        "title": f"{len(runs)} runs",
        "table": as_table(compare(arms)),
        "warnings": [f"{run.path}: {text}" for run in runs for text in warnings_of(run.metrics)],
        "arms": {
            name: {
                "score": _pooled([_macro_by_step(run) for run in same]),
                "reward": _pooled([dict(_curves(run.metrics).get("reward", ())) for run in same]),
            }
            for name, same in arms.items()
        },
    }


def _curves(metrics: Sequence[dict[str, Any]]) -> dict[str, list[tuple[int, float]]]:
    """Each metric as at most `_POINTS` pairs of a step and the mean of the steps up to it."""
    span, curves = math.ceil(len(metrics) / _POINTS) or 1, dict[str, list]()
    for start in range(0, len(metrics), span):
        lines = metrics[start : start + span]
        for name in dict.fromkeys(name for line in lines for name in line if name != "step"):
            values = [line[name] for line in lines if name in line]
            point = (lines[-1]["step"], float(f"{sum(values) / len(values):.4g}"))
            curves.setdefault(name, []).append(point)
    return curves


def _macro_by_step(run: LoggedRun) -> dict[int, float]:
    scores: dict[int, list[float]] = {}
    for line in run.evals:
        scores.setdefault(line["step"], []).append(line["score"])
    return {step: sum(some) / len(some) for step, some in scores.items()}


def _pooled(curves: Sequence[dict[int, float]]) -> list[tuple]:
    """The mean and interval at each step that every seed has, and at their ends."""
    steps = sorted(set.intersection(*map(set, curves)))
    points = [(step, *interval([curve[step] for curve in curves])) for step in steps]
    if steps and len(set(map(max, curves))) > 1:  # A budget of tokens ends each at its own step.
        last = round(sum(map(max, curves)) / len(curves))
        points.append((last, *interval([curve[max(curve)] for curve in curves])))
    return points


def _spread(items: Sequence[Any], count: int) -> list[Any]:
    """At most `count` items, evenly spaced, with the first and the last."""
    indices = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[index] for index in indices]


def _trees(files: dict[int, Path]) -> dict[int, list[dict]]:
    """Fewer steps are shown if their trees are large."""
    largest = max((file.stat().st_size for file in files.values()), default=0)
    count = int(np.clip(_TREE_BYTES // (largest + 1), 2, _SAVED_STEPS))
    return {step: read_trees(files[step]) for step in _spread(list(files), count)}


def _finite(value: Any) -> Any:
    """Python writes NaN into JSON, and a browser refuses it."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
