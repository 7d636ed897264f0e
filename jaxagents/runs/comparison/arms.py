"""Pools runs over seeds into arms, and compares the arms."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from jaxagents.runs.comparison.intervals import interval
from jaxagents.runs.comparison.scoring import why_incomparable
from jaxagents.runs.comparison.speed import Curve, curve_of, speeds_of
from jaxagents.runs.logs.reader import LoggedRun, score_beside

Arms = Mapping[str, Sequence[LoggedRun]]

_ROUNDING = 1e-9
UNFINISHED = "one of them has not finished"


def pool_seeds(runs: Sequence[LoggedRun]) -> Arms:
    """Groups runs into arms.

    The runs of an arm differ only in their seed, and so in their teacher's folder. They were also
    scored on the same tasks.
    """
    settings = [
        re.sub(r"/seed-\d+", "", json.dumps(run.config | {"seed": 0}, sort_keys=True))
        for run in runs
    ]
    sets = [frozenset(run.latest_scores) for run in runs]
    # A seed that has not been scored yet joins the others that have its settings.
    usual_sets = {key: scored for key, scored in zip(settings, sets, strict=True) if scored}
    alike: dict[tuple, list[LoggedRun]] = {}
    for run, key, scored in zip(runs, settings, sets, strict=True):
        alike.setdefault((key, scored or usual_sets.get(key)), []).append(run)
    root = os.path.commonpath([run.path.resolve().parent for run in runs])
    arms: dict[str, list[LoggedRun]] = {}
    for same in alike.values():
        names = [os.path.relpath(run.path.resolve(), root) for run in same]
        stems = {re.sub(r"[-_/]*(seed)?[-_]*\d+$", "", name) for name in names} - {"", *arms}
        arms[stems.pop() if len(stems) == 1 < len(names) else ", ".join(names)] = same
    return arms


def compare(arms: Arms, reach: float | None = None) -> list[dict[str, Any]]:
    """Returns a row of scores and costs for each arm, with a `verdict` in words.

    `versus_first` pairs each seed with the same seed of the first arm. It is None where their
    scores were taken in different ways or either has not finished, and `not_compared` says why.
    An arm has no `score` or `gain` until all of its seeds have finished. `reach` is the score for
    `tokens_to_reach`.
    """
    first_runs, *_ = arms.values()
    verdicts, speeds, rows = _verdicts(arms), speeds_of(_curves(arms), reach), []
    for name, runs in arms.items():
        is_finished = not _unfinished_seeds(runs)
        reason = "" if runs is first_runs else _why_not_compared(runs, first_runs)
        scores = [None if run.unfinished else _macro(run.evaluation(last=True)) for run in runs]
        columns: dict[str, list] = {
            "start": [_macro(run.evaluation(last=False)) for run in runs],
            "score": scores if is_finished else [],
            "gain": list(map(_gain, runs)) if is_finished else [],
            "versus_first": [] if reason or runs is first_runs else _leads(runs, first_runs),
            "tokens": [run.total("tokens") for run in runs],
            "seconds": [run.total("time/step") for run in runs],
            "compile_seconds": [run.compile_seconds for run in runs],
            "training_seconds": list(map(_training_seconds, runs)),
            "peak_gb": [run.peak_gb for run in runs],
        }
        row: dict[str, Any] = {"arm": name, "seeds": len(runs), "scores": scores}
        for column, values in columns.items():
            row[column], row[f"{column}_ci"] = interval(values)
        row |= {
            **speeds[name],
            "compile_is_estimate": not all(run.logged_compiling for run in runs),
            "excluded": sum(map(_lost_episodes, runs)),
            "not_compared": reason or None,
            "sets": _sets(runs),
            "finished": is_finished,
            "verdict": verdicts[name],
            "runs": [
                {"seed": run.config["seed"], "path": str(run.path), "unfinished": run.unfinished}
                for run in runs
            ],
        }
        rows.append(row)
    return rows


def _curves(arms: Arms) -> dict[str, dict[int, Curve]]:
    """Returns each arm's curves by seed.

    An arm has none if a seed lacks one, or if it was not scored like the first arm.
    """
    first, *_ = arms
    curves = {}
    for name, runs in arms.items():
        of_seeds = {run.config["seed"]: curve for run in runs if (curve := curve_of(run))}
        is_alike = name == first or _why_not_compared(runs, arms[first]) in ("", UNFINISHED)
        curves[name] = of_seeds if len(of_seeds) == len(runs) and is_alike else {}
    return curves


def _verdicts(arms: Arms) -> dict[str, str]:
    """Returns each arm's verdict. Finished arms that were scored alike share one."""
    verdicts: dict[str, str] = {}
    contests: list[list[str]] = []
    for name, runs in arms.items():
        if progress := _unfinished_seeds(runs):
            verdicts[name] = f"{name} has not finished, so it is not ranked: {progress}."
        elif not _sets(runs):
            verdicts[name] = f"{name} has no evaluation, so it is not ranked."
        else:
            for rivals in contests:
                if not any(_why_not_compared(runs, arms[rival]) for rival in rivals):
                    rivals.append(name)
                    break
            else:
                contests.append([name])
    for rivals in contests:
        verdicts |= dict.fromkeys(rivals, _who_won({name: arms[name] for name in rivals}))
    return verdicts


def _who_won(arms: Arms) -> str:
    """Returns a verdict on finished arms that were scored alike.

    The arm with the best mean wins if the interval of its lead over each other arm is above 0.
    """
    first_runs, *_ = arms.values()
    mean_leads = {
        name: fmean(_lead(run, first_runs[0]) for run in runs) for name, runs in arms.items()
    }
    leader = max(arms, key=mean_leads.__getitem__)
    measure = measure_of(_sets(first_runs))
    if len(arms) == 1:
        return f"There is no winner, as no other finished arm was scored in the way of {leader}."
    close, unpaired, margins = [], [], []
    for name, runs in arms.items():
        if name == leader:
            continue
        lead, half = interval(_leads(arms[leader], runs))
        if lead is None or half is None:
            unpaired.append(name)
            continue
        margins.append(f"{name} by {lead:z.3f} ± {half:.3f}")
        if lead - half < _ROUNDING:
            close.append(name)
    sentences = []
    if close:
        sentences.append(f"No clear difference between {listed([leader, *close])} in {measure}.")
    if unpaired:
        sentences.append(
            f"Cannot tell whether {leader} beats {listed(unpaired)} in {measure}, "
            "as that takes two seeds in common."
        )
    if not sentences:
        sentences.append(f"{leader} wins in {measure}.")
    if margins:
        sentences.append(f"{leader} leads {listed(margins)}.")
    return " ".join(sentences)


def listed(names: Sequence[str]) -> str:
    """Returns names as a phrase, such as `a, b and c`."""
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _sets(runs: Sequence[LoggedRun]) -> list[dict[str, str]]:
    """Returns the name and the metric of each evaluation set behind an arm's score."""
    series = max((run.latest_scores.values() for run in runs), key=len)
    return [{"dataset": lines[-1]["dataset"], "metric": lines[-1]["metric"]} for lines in series]


def measure_of(sets: Sequence[Mapping[str, str]]) -> str:
    """Returns what a score over these `sets` of a row is, such as `em on dev`."""
    names = [f"{scored['metric']} on {scored['dataset']}" for scored in sets]
    return f"the mean of {listed(names)}" if len(names) > 1 else "".join(names)


def _unfinished_seeds(runs: Sequence[LoggedRun]) -> str:
    """Returns how far each unfinished seed has come, or an empty string if there is none."""
    return "; ".join(
        f"seed {run.config['seed']} is at {run.unfinished}" for run in runs if run.unfinished
    )


def _pairs(runs: Sequence[LoggedRun], others: Sequence[LoggedRun]) -> list[tuple[LoggedRun, ...]]:
    """Returns the two arms' runs of each seed that both have."""
    ours, theirs = ({run.config["seed"]: run for run in arm} for arm in (runs, others))
    return [(run, theirs[seed]) for seed, run in ours.items() if seed in theirs]


def _why_not_compared(runs: Sequence[LoggedRun], others: Sequence[LoggedRun]) -> str:
    if _unfinished_seeds([*runs, *others]):
        return UNFINISHED
    pairs = _pairs(runs, others) or [(runs[0], others[0])]
    return min({why_incomparable(*pair) for pair in pairs} - {""}, default="")


def _leads(runs: Sequence[LoggedRun], others: Sequence[LoggedRun]) -> list[float]:
    return [_lead(run, other) for run, other in _pairs(runs, others) if run.latest_scores]


def _macro(scores: Mapping[tuple, float]) -> float | None:
    return fmean(scores.values()) if scores else None


def _gain(run: LoggedRun) -> float | None:
    starts, ends = run.evaluation(last=False), run.evaluation(last=True)
    return _macro({key: ends[key] - starts[key] for key in starts})


def _lead(run: LoggedRun, other: LoggedRun) -> float:
    """Returns how far a run's last scores are ahead of another's, with failures scored alike."""
    leads = []
    for key, ours in run.latest_scores.items():
        theirs = other.latest_scores[key]
        both = [*ours, *theirs]
        leads.append(score_beside(ours[-1], both) - score_beside(theirs[-1], both))
    return fmean(leads)


def _training_seconds(run: LoggedRun) -> float | None:
    compiling = run.compile_seconds
    return None if compiling is None else run.total("time/step") - compiling


def _lost_episodes(run: LoggedRun) -> int:
    """Counts those of the first and the last evaluation, which are the two that a row shows."""
    shown = (line for lines in run.latest_scores.values() for line in lines[:1] + lines[1:][-1:])
    return sum(line["excluded"] for line in shown)
