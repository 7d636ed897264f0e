"""Scores a team on held-out tasks, with standard errors and a record of each item."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Any

from ml_collections import ConfigDict

from jaxagents.generation import Generator
from jaxagents.progress import counting
from jaxagents.rollout.growing import Seed
from jaxagents.rollout.setting import Setting
from jaxagents.run.datasets import Corpora, Dataset
from jaxagents.run.health import Warnings, refuse_outages
from jaxagents.run.hosts import grow_together
from jaxagents.run.metrics import part_names, part_values
from jaxagents.run.records import result_text
from jaxagents.tasks.scorers import exact_match, hotpotqa_f1
from jaxagents.tree import Episode, Reply, Task, Tree

_EPISODES_AT_ONCE = 512


@dataclass(frozen=True)
class Evaluation:
    summary: dict[str, Any]
    items: list[dict[str, Any]]
    trees: list[Tree]
    """The first run of each task."""


def greedy(setting: Setting) -> Setting:
    roles = {name: replace(role, temperature=0.0) for name, role in setting.roles.items()}
    return replace(
        setting, roles=roles, default_role=replace(setting.default_role, temperature=0.0)
    )


def evaluate(
    setting: Setting, generator: Generator, data: Dataset, corpora: Corpora, config: ConfigDict
) -> Evaluation:
    """The draws do not depend on the step, so that scores before and after can be paired."""
    corpus, samples = corpora.for_sets([data]), config.eval.samples
    setting = replace(setting, open_search=corpus.open)
    setting = setting if samples > 1 or config.eval.sample else greedy(setting)
    tasks = data.tasks[: config.data.eval_limit or None]
    seeds = [
        Seed(t, (config.seed, "eval", i, n)) for i, t in enumerate(tasks) for n in range(samples)
    ]
    trees = []
    with counting(f"Evaluating {data.name}", len(seeds)) as advance:
        for start in range(0, len(seeds), _EPISODES_AT_ONCE):
            trees += grow_together(
                setting, generator, seeds[start : start + _EPISODES_AT_ONCE], advance
            )
            refuse_outages(trees, config.rollout.max_excluded)
    runs = [
        [episode for tree in trees[start : start + samples] for episode in tree.scored]
        for start in range(0, len(trees), samples)
    ]
    scored = [episode for episodes in runs for episode in episodes]
    parts = part_names(scored)
    items = [_item(data.name, task, run, parts) for task, run in zip(tasks, runs, strict=True)]
    metrics = sorted({episode.reward.metric for episode in scored} - {""})
    Warnings(config).check(trees)
    summary = {
        "dataset": data.name,
        "metric": ", ".join(metrics) or "reward",
        "tasks": len(tasks),
        **summarise(items, samples),
        "failed": sum(episode.status == "failed" for episode in scored),
        "excluded": len(trees) - len(scored),
        "corpus": corpus.name,
    }
    return Evaluation(summary, items, trees[::samples])


def _item(dataset: str, task: Task, episodes: Sequence[Episode], parts: Sequence[str]) -> dict:
    """A task's means over its runs. It has no measures if every run was excluded."""
    values = {name: part_values(episodes, name) for name in parts}
    texts = [result_text(episode) for episode in episodes]
    if task.answers and all(isinstance(e.result, str | Reply | None) for e in episodes):
        for name, scorer in (("em", exact_match), ("f1", hotpotqa_f1)):
            values.setdefault(name, [scorer(text, task.answers) for text in texts])
    values = {"score": [episode.reward.outcome for episode in episodes]} | values
    measures = {name: fmean(some) for name, some in values.items() if some}
    if episodes:
        measures["pass"] = float(max(values["score"]) >= 1)
        measures["calls"] = fmean(len(episode.calls) for episode in episodes)
        measures["tokens"] = fmean(
            sum(len(call.prompt) + len(call.reply.ids) for call in e.calls) for e in episodes
        )
    return {
        "dataset": dataset,
        "id": task.id,
        "question": task.question,
        "answers": task.answers,
        "predictions": texts,
        "measures": measures,
    }


def summarise(items: Sequence[Mapping[str, Any]], samples: int) -> dict[str, Any]:
    """Means over tasks. With k samples, `score` is avg@k and `pass` is pass@k."""
    measured = [item["measures"] for item in items if item["measures"]]
    summary: dict[str, Any] = {"n": len(measured), "samples": samples}
    for name in dict.fromkeys(name for measures in measured for name in measures):
        values = [measures[name] for measures in measured if name in measures]
        summary[name], summary[f"{name}_se"] = mean_and_error(values)
    return summary


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    return fmean(values), stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0.0


def paired_gain(items: Sequence[Mapping], before: Sequence[Mapping]) -> dict[str, float]:
    """The mean change in score over the tasks that both evaluations scored."""

    def scores(some: Sequence[Mapping]) -> dict[tuple, float]:
        scored = (item for item in some if item["measures"])
        return {(i["dataset"], i["id"], i["question"]): i["measures"]["score"] for i in scored}

    old = scores(before)
    changes = [score - old[key] for key, score in scores(items).items() if key in old]
    return dict(zip(("gain", "gain_se"), mean_and_error(changes), strict=True)) if changes else {}


def macro_mean(summaries: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Every set weighs the same, whatever its size."""
    macro = {}
    for name in ("score", "em", "f1", "pass"):
        if all(name in summary for summary in summaries):
            macro[name] = fmean(summary[name] for summary in summaries)
            variance = sum(summary[f"{name}_se"] ** 2 for summary in summaries)
            macro[f"{name}_se"] = variance**0.5 / len(summaries)
    return macro
