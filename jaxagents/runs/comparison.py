"""Pools runs over seeds, and compares them."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

from jaxagents.runs.comparability import why_incomparable, why_scored_otherwise
from jaxagents.runs.logged import LoggedRun, find_runs, score_beside, set_of
from jaxagents.types.errors import UserError

Arms = Mapping[str, Sequence[LoggedRun]]

_ROUNDING = 1e-9
_UNFINISHED = "one of them has not finished"


def interval(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    """The mean, and half the width of Student's 95% interval, which takes two values or more."""
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return (known[0] if known else None), None
    return fmean(known), float(stdtrit(len(known) - 1, 0.975)) * stdev(known) / len(known) ** 0.5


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


def compare(arms: Arms) -> list[dict[str, Any]]:
    """Returns a row of scores and costs for each arm, with a `verdict` in words.

    `versus_first` pairs each seed with the same seed of the first arm. It is None where their
    scores were taken in different ways or either has not finished, and `not_compared` says why.
    An arm has no `score` or `gain` until all of its seeds have finished.
    """
    first_runs, *_ = arms.values()
    verdicts, rows = _verdicts(arms), []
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
        sentences.append(f"No clear difference between {_listed([leader, *close])} in {measure}.")
    if unpaired:
        sentences.append(
            f"Cannot tell whether {leader} beats {_listed(unpaired)} in {measure}, "
            "as that takes two seeds in common."
        )
    if not sentences:
        sentences.append(f"{leader} wins in {measure}.")
    if margins:
        sentences.append(f"{leader} leads {_listed(margins)}.")
    return " ".join(sentences)


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _sets(runs: Sequence[LoggedRun]) -> list[dict[str, str]]:
    """Returns the name and the metric of each evaluation set behind an arm's score."""
    series = max((run.latest_scores.values() for run in runs), key=len)
    return [{"dataset": lines[-1]["dataset"], "metric": lines[-1]["metric"]} for lines in series]


def measure_of(sets: Sequence[Mapping[str, str]]) -> str:
    """Returns what a score over these `sets` of a row is, such as `em on dev`."""
    names = [f"{scored['metric']} on {scored['dataset']}" for scored in sets]
    return f"the mean of {_listed(names)}" if len(names) > 1 else "".join(names)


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
        return _UNFINISHED
    pairs = _pairs(runs, others) or [(runs[0], others[0])]
    return min({why_incomparable(*pair) for pair in pairs} - {""}, default="")


def _leads(runs: Sequence[LoggedRun], others: Sequence[LoggedRun]) -> list[float]:
    return [_lead(run, other) for run, other in _pairs(runs, others) if run.latest_scores]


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
        if row["not_compared"] not in (None, _UNFINISHED)
    ]


def caption(rows: Sequence[Mapping[str, Any]]) -> str:
    """Returns the sentences that explain `as_table`: what the scores and the intervals are."""
    arms_by_measure: dict[str, list[str]] = {}
    for row in rows:
        if row["sets"]:
            arms_by_measure.setdefault(measure_of(row["sets"]), []).append(row["arm"])
    sentences = []
    for measure, names in arms_by_measure.items():
        whose = f" of {_listed(names)}" if len(arms_by_measure) > 1 else ""
        sentences.append(f"The score{whose} is {measure}, at the last step.")
    sentences.append(
        "Figures are means over seeds, ± is Student's 95% interval, and differences are paired by "
        "seed. Training seconds leave out compiling."
    )
    if any(row["compile_is_estimate"] for row in rows):
        sentences.append(
            "A run that did not log its compiling has an estimate, marked ~: the time of step 1 "
            "beyond that of the median step."
        )
    return " ".join(sentences)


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
    return sum(line.get("excluded", 0) for line in shown)


_COLUMNS = {
    "start": ("Start", "{:z.3f}"),
    "score": ("Score", "{:z.3f}"),
    "gain": ("Gain", "{:+z.3f}"),
    "versus_first": ("Against the first", "{:+z.3f}"),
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
            return "unfinished" if column == "score" and not row["finished"] else ""
        form, half = _COLUMNS[column][1], row.get(f"{column}_ci")
        text = form.format(row[column])
        if column.endswith("seconds") and row["compile_is_estimate"]:
            return f"~{text}"
        return f"{text} ± {half:.3f}" if half is not None and ".3f" in form else text

    lines = [[row["arm"], str(row["seeds"]), *(cell(row, c) for c in _COLUMNS)] for row in rows]
    return [["Arm", "Seeds", *(heading for heading, _ in _COLUMNS.values())], *lines]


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


def best_arm(folder: Path, step: int | str) -> tuple[str, list[LoggedRun], float, int]:
    """Finds the arm whose seeds have the best mean score at a step, on their first evaluation set.

    Returns its name, its runs, that score, and how many episodes those evaluations lost.
    """
    arms: dict[str, list[LoggedRun]] = {}
    for run in find_runs([folder]):
        arms.setdefault(run.path.parent.name, []).append(run)
        if step == "best" and run.unfinished:
            raise UserError(
                f"No arm in {folder} is the best yet, as {run.path} is at {run.unfinished}. "
                "Finish it, or name a step that every run has with --step."
            )

    def line_of(run: LoggedRun) -> dict[str, Any]:
        own = (
            [run.best_line()]
            if step == "best"
            else [x for x in run.first_set() if x["step"] == step]
        )
        if not own:
            raise UserError(f"{run.path} has no evaluation of step {step}.")
        return own[0]

    lines = {name: list(map(line_of, runs)) for name, runs in arms.items()}
    if len({set_of(line) for some in lines.values() for line in some}) > 1:
        raise UserError(f"The runs in {folder} were scored on different sets, so none is the best.")
    first, *_ = arms.values()
    baseline = {run.config["seed"]: run for run in first}
    for name, runs in arms.items():
        for run in runs:
            if reason := why_scored_otherwise(run, baseline.get(run.config["seed"], first[0])):
                raise UserError(
                    f"No arm in {folder} is the best, as the scores of {name} do not compare with "
                    f"those of {next(iter(arms))}: {reason}. Evaluate the runs one by one."
                )
    every_line = [line for some in lines.values() for line in some]
    scores = {name: fmean(score_beside(line, every_line) for line in lines[name]) for name in lines}
    best = max(scores, key=scores.__getitem__)
    return best, arms[best], scores[best], sum(line.get("excluded", 0) for line in lines[best])
