"""Scores a team on held-out tasks, with standard errors and a record of each item."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from ml_collections import ConfigDict

from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.runner import Rollout
from jaxagents.runs.records import result_text
from jaxagents.runs.scores import Evaluation, summarise
from jaxagents.scorers.words import exact_match, hotpotqa_f1
from jaxagents.support.progress import counting
from jaxagents.training.corpora import Corpora
from jaxagents.training.datasets import Dataset
from jaxagents.training.health import Warnings, refuse_outages
from jaxagents.training.hosts import roll_out_together
from jaxagents.training.metrics import part_names, part_values
from jaxagents.types.engine import Engine
from jaxagents.types.tree import Episode, Reply, Task

_EPISODES_AT_ONCE = 512


def greedy(rollout_config: RolloutConfig) -> RolloutConfig:
    roles = {name: replace(role, temperature=0.0) for name, role in rollout_config.roles.items()}
    return replace(
        rollout_config,
        roles=roles,
        default_role=replace(rollout_config.default_role, temperature=0.0),
    )


def evaluate(
    rollout_config: RolloutConfig,
    engine: Engine,
    data: Dataset,
    corpora: Corpora,
    config: ConfigDict,
) -> Evaluation:
    """The draws do not depend on the step, so that scores before and after can be paired."""
    corpus, samples = corpora.for_sets([data]), config.eval.samples
    rollout_config = replace(rollout_config, open_search=corpus.open)
    rollout_config = rollout_config if samples > 1 or config.eval.sample else greedy(rollout_config)
    tasks = data.tasks[: config.data.eval_limit or None]
    rollouts = [
        Rollout(t, (config.seed, "eval", i, n)) for i, t in enumerate(tasks) for n in range(samples)
    ]
    trees = []
    with counting(f"Evaluating {data.name}", len(rollouts)) as advance:
        for start in range(0, len(rollouts), _EPISODES_AT_ONCE):
            trees += roll_out_together(
                rollout_config, engine, rollouts[start : start + _EPISODES_AT_ONCE], advance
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
