"""Scores a team on held-out tasks, with standard errors and a record of each item."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from jaxagents.assembly.datasets import Dataset
from jaxagents.assembly.episode_checks import EpisodeChecks, refuse_outages
from jaxagents.assembly.models import Models
from jaxagents.assembly.setup import Setup
from jaxagents.config.overrides import flatten
from jaxagents.config.schema import CHANGES_SCORES, has_trait
from jaxagents.credit.failures import failure_outcome
from jaxagents.data.corpus import pool_passages
from jaxagents.data.seen import SeenQuestions
from jaxagents.distributed import hosts
from jaxagents.distributed.exchange import roll_out_together
from jaxagents.rollout.config import RolloutConfig, Search
from jaxagents.rollout.runner import Rollout
from jaxagents.runs.logs.records import result_text
from jaxagents.runs.logs.scores import (
    UNNAMED_METRIC,
    Evaluation,
    History,
    part_names,
    part_values,
    side_outcomes,
    summarise,
)
from jaxagents.runs.resume.digests import tasks_digest
from jaxagents.runs.stored_config import as_stored
from jaxagents.scorers.words import exact_match, hotpotqa_f1
from jaxagents.support.progress import counting
from jaxagents.support.secrets import masked
from jaxagents.types.engine import Engine
from jaxagents.types.tree import Episode, Reply, Reward, Task, Tree

_EPISODES_AT_ONCE = 512


def greedy(rollout_config: RolloutConfig) -> RolloutConfig:
    """Returns a rollout's config with every role at temperature zero."""
    roles = {name: replace(role, temperature=0.0) for name, role in rollout_config.roles.items()}
    default = replace(rollout_config.default_role, temperature=0.0)
    return replace(rollout_config, roles=roles, default_role=default)


@dataclass(frozen=True)
class HeldOut:
    """Holds the tasks of a set that are scored, and says how.

    Attributes:
        data: The whole set.
        tasks: Those that are scored.
        left_out: How many tasks the weights have seen. It and `seen` are None if that is not known.
        seen: Whether all are training questions, which are then scored after all.
        fingerprint: Names a series of comparable scores, by a digest of the tasks and one of the
            settings. A run adds a number each time that a resume finds the same weights scoring
            otherwise. The logs call it `way`.
    """

    data: Dataset
    tasks: Sequence[Task]
    left_out: int | None
    seen: bool | None
    fingerprint: str


class Evaluator:
    """Runs a setup's team on held-out tasks, and scores it. It leaves out the `seen` questions."""

    def __init__(self, setup: Setup, models: Models, seen: SeenQuestions) -> None:
        self._config, self._setup, self._seen = setup.config, setup, seen
        self._samplers = hosts.of(models.main.sampler_mesh)
        self._sampled = setup.config.eval.samples > 1 or setup.config.eval.sample
        rollout_config = setup.team.rollout_config(models.chats)
        self._rollout_config = rollout_config if self._sampled else greedy(rollout_config)
        self._checks = EpisodeChecks(setup.config, setup.team)

    def held_out(self, data: Dataset) -> HeldOut:
        """Returns the tasks of a set that are scored, with their fingerprint."""
        config = self._config
        asked = data.tasks[: config.data.eval_limit or None]
        new = [task for task in asked if task not in self._seen]
        tasks = new or asked
        settings = {k: v for k, v in flatten(as_stored(config)) if has_trait(k, CHANGES_SCORES)}
        searched = [] if config.data.corpus else list(map(str, pool_passages(data.tasks)))
        how = json.dumps([settings, self._setup.team.options, searched], sort_keys=True)
        digests = tasks_digest([tasks]), hashlib.sha256(how.encode()).hexdigest()
        fingerprint = "-".join(digest[:12] for digest in digests)
        if not self._seen.complete and new:
            return HeldOut(data, tasks, None, None, fingerprint)
        return HeldOut(data, tasks, len(asked) - len(tasks), not new, fingerprint)

    def evaluate(
        self,
        engine: Engine,
        held_out: HeldOut,
        history: History | None = None,
        indices: Sequence[int] | None = None,
    ) -> Evaluation:
        """Scores the set's tasks, or only those with these `indices`.

        A task's random draws depend only on its index, so that scores before and after can be
        paired. An episode that is lost to an outage is scored as a failure, since leaving it out
        would let a team raise its score by causing outages.
        """
        config, corpus = self._config, self._setup.corpora.for_sets([held_out.data])
        name, samples = held_out.data.name, config.eval.samples
        tasks = {index: held_out.tasks[index] for index in indices or range(len(held_out.tasks))}
        trees = self._roll_out(engine, name, tasks, corpus.open)
        episodes = [episode for tree in trees for episode in tree.episodes]
        lowest = min((e.reward.outcome for e in episodes if e.status == "done"), default=None)
        ever = (history or History()).lowest(held_out.fingerprint, lowest)
        failure = failure_outcome(config.rollout.failure_reward, ever)
        for episode in episodes:
            if episode.status != "done":
                episode.reward = Reward(failure)
        parts = part_names(episodes)
        common = {"dataset": name, "way": held_out.fingerprint, "failure_reward": failure}
        runs = [episodes[start : start + samples] for start in range(0, len(episodes), samples)]
        items = [
            {**common, "index": index, **_item(tasks[index], run, parts)}
            for index, run in zip(tasks, runs, strict=True)
        ]
        results = ascii([item["predictions"] for item in items])
        summary = {
            "dataset": name,
            "metric": ", ".join(sorted({e.reward.metric for e in episodes} - {""}))
            or UNNAMED_METRIC,
            "tasks": len(tasks),
            **summarise(items, samples),
            "sampled": self._sampled,
            "failed": sum(episode.status == "failed" for episode in episodes),
            "excluded": sum(episode.status == "excluded" for episode in episodes),
            "trimmed": sum(call.trimmed for tree in trees for call in tree.calls),
            "left_out": held_out.left_out,
            "seen": held_out.seen,
            "corpus": masked(corpus.name),
            **common,
            "results": hashlib.sha256(results.encode()).hexdigest()[:12],
            "failed_share": fmean(item["failed_share"] for item in items),
            "lowest_reward": lowest,
        }
        return Evaluation(summary, items, trees)

    def _roll_out(
        self,
        engine: Engine,
        name: str,
        tasks: Mapping[int, Task],
        search: Callable[[], Search | None],
    ) -> list[Tree]:
        config, rollout_config = self._config, replace(self._rollout_config, open_search=search)
        rollouts = [
            Rollout(task, (config.seed, "eval", index, sample))
            for index, task in tasks.items()
            for sample in range(config.eval.samples)
        ]
        trees = []
        with counting(f"Evaluating {name}", len(rollouts)) as advance:
            for start in range(0, len(rollouts), _EPISODES_AT_ONCE):
                part = rollouts[start : start + _EPISODES_AT_ONCE]
                trees += roll_out_together(rollout_config, engine, part, self._samplers, advance)
                refuse_outages(trees, config.rollout.max_excluded)
                self._checks.check(trees[start:])
        return trees


def _item(task: Task, episodes: Sequence[Episode], parts: Sequence[str]) -> dict:
    """Returns a task's means over its runs, in which a lost run counts as a failed one."""
    lost = sum(episode.status == "excluded" for episode in episodes)
    episodes = [
        replace(episode, status="failed", result=None) if episode.status == "excluded" else episode
        for episode in episodes
    ]
    values = {name: part_values(episodes, name) for name in parts}
    values |= {f"outcome/{role}": side for role, side in side_outcomes(episodes).items()}
    done = [episode.status == "done" for episode in episodes]
    texts = [result_text(episode) for episode in episodes]
    if task.answers and all(isinstance(e.result, str | Reply | None) for e in episodes):
        for name, scorer in (("em", exact_match), ("f1", hotpotqa_f1)):
            pairs = zip(texts, done, strict=True)
            values.setdefault(name, [scorer(t, task.answers) if ok else 0.0 for t, ok in pairs])
    values = {"score": [episode.reward.outcome for episode in episodes]} | values
    measures = {name: fmean(of_runs) for name, of_runs in values.items() if of_runs}
    measures["pass"] = float(max(values["score"]) >= 1)
    if len(episodes) > 1:
        measures["pass_all"] = float(min(values["score"]) >= 1)
    measures["calls"] = fmean(len(episode.calls) for episode in episodes)
    measures["tokens"] = fmean(
        sum(len(call.prompt) + len(call.reply.ids) for call in e.calls) for e in episodes
    )
    return {
        "id": task.id,
        "question": task.question,
        "answers": task.answers,
        "predictions": texts,
        "failed_share": 1 - fmean(done),
        "excluded": lost,
        "measures": measures,
    }
