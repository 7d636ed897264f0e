"""Scores a team on held-out tasks, with standard errors and a record of each item."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxagents.config.overrides import flatten
from jaxagents.credit.failures import failure_outcome
from jaxagents.data.corpus import pool_passages
from jaxagents.data.seen import SeenQuestions
from jaxagents.rollout.config import RolloutConfig, Search
from jaxagents.rollout.runner import Rollout
from jaxagents.runs.records import result_text
from jaxagents.runs.scores import UNNAMED_METRIC, Evaluation, History, summarise
from jaxagents.runs.stored_config import as_stored
from jaxagents.scorers.words import exact_match, hotpotqa_f1
from jaxagents.support.progress import counting
from jaxagents.support.secrets import masked
from jaxagents.text.chat import Chat
from jaxagents.training.corpora import Corpora
from jaxagents.training.datasets import Dataset
from jaxagents.training.digests import tasks_digest
from jaxagents.training.health import Health, refuse_outages
from jaxagents.training.metrics import part_names, part_values, side_outcomes
from jaxagents.training.sharing import roll_out_together
from jaxagents.training.team_spec import TeamSpec
from jaxagents.types.engine import Engine
from jaxagents.types.tree import Episode, Reply, Reward, Task, Tree

_EPISODES_AT_ONCE = 512
_DECIDE_A_SCORE = (
    r"seed|model\.dtype|rollout\.(max_calls|failure_reward|tool_timeout)|eval\.(?!every|patience).*"
    r"|(team_options|reward_options|tool_options|roles?)\..*"
)


def decides_a_score(key: str) -> bool:
    """Returns whether scores that were taken with two values of this config key differ in kind."""
    return bool(re.fullmatch(_DECIDE_A_SCORE, key))


def greedy(rollout_config: RolloutConfig) -> RolloutConfig:
    roles = {name: replace(role, temperature=0.0) for name, role in rollout_config.roles.items()}
    return replace(
        rollout_config,
        roles=roles,
        default_role=replace(rollout_config.default_role, temperature=0.0),
    )


@dataclass(frozen=True)
class HeldOut:
    """The tasks of a set that are scored, and how."""

    data: Dataset
    tasks: Sequence[Task]
    left_out: int | None
    """How many tasks the weights have seen. It and `seen` are None if that is not known."""
    seen: bool | None
    """Whether they are all training questions."""
    way: str
    """Names a series of comparable scores: a digest of the tasks, and one of the settings.

    A run adds a number each time that a resume finds the same weights scoring otherwise.
    """


class Evaluator:
    """Runs a config's team on held-out tasks, and scores it."""

    def __init__(
        self,
        config: ConfigDict,
        team: TeamSpec,
        chats: Mapping[str, Chat],
        corpora: Corpora,
        trained_on: SeenQuestions,
        samplers: Sequence[int] = (),
    ) -> None:
        """`samplers` are the hosts that sample, which by default are all."""
        self._samplers = samplers or range(jax.process_count())
        self._config, self._team, self._corpora, self._trained_on = (
            config,
            team,
            corpora,
            trained_on,
        )
        self._sampled = config.eval.samples > 1 or config.eval.sample
        rollout_config = team.rollout_config(chats)
        self._rollout_config = rollout_config if self._sampled else greedy(rollout_config)
        self._health = Health(config, team)

    def held_out(self, data: Dataset) -> HeldOut:
        config, team = self._config, self._team
        asked = data.tasks[: config.data.eval_limit or None]
        new = [task for task in asked if task not in self._trained_on]
        tasks = new or asked
        settings = {k: v for k, v in flatten(as_stored(config)) if decides_a_score(k)}
        searched = [] if config.data.corpus else list(map(str, pool_passages(data.tasks)))
        how = json.dumps([settings, team.options, searched], sort_keys=True)
        digests = tasks_digest([Dataset("", tasks)]), hashlib.sha256(how.encode()).hexdigest()
        way = "-".join(digest[:12] for digest in digests)
        if not self._trained_on.complete and new:
            return HeldOut(data, tasks, None, None, way)
        return HeldOut(data, tasks, len(asked) - len(tasks), not new, way)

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
        config, corpus = self._config, self._corpora.for_sets([held_out.data])
        name, samples = held_out.data.name, config.eval.samples
        tasks = {index: held_out.tasks[index] for index in indices or range(len(held_out.tasks))}
        trees = self._roll_out(engine, name, tasks, corpus.open)
        episodes = [episode for tree in trees for episode in tree.episodes]
        lowest = min((e.reward.outcome for e in episodes if e.status == "done"), default=None)
        ever = (history or History()).lowest(held_out.way, lowest)
        failure = failure_outcome(config.rollout.failure_reward, ever)
        for episode in episodes:
            if episode.status != "done":
                episode.reward = Reward(failure)
        parts = part_names(episodes)
        common: dict[str, Any] = {"dataset": name, "way": held_out.way, "failure_reward": failure}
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
                some = rollouts[start : start + _EPISODES_AT_ONCE]
                trees += roll_out_together(rollout_config, engine, some, self._samplers, advance)
                refuse_outages(trees, config.rollout.max_excluded)
                self._health.check_episodes(trees[start:])
        return trees


def _item(task: Task, episodes: Sequence[Episode], parts: Sequence[str]) -> dict:
    """Returns a task's means over its runs, in which a lost run counts as a failed one."""
    lost = sum(episode.status == "excluded" for episode in episodes)
    episodes = [
        replace(episode, status="failed", result=None) if episode.status == "excluded" else episode
        for episode in episodes
    ]
    values = {name: part_values(episodes, name) for name in parts}
    values |= {f"outcome/{role}": own for role, own in side_outcomes(episodes).items()}
    done = [episode.status == "done" for episode in episodes]
    texts = [result_text(episode) for episode in episodes]
    if task.answers and all(isinstance(e.result, str | Reply | None) for e in episodes):
        for name, scorer in (("em", exact_match), ("f1", hotpotqa_f1)):
            values.setdefault(
                name,
                [ok * scorer(text, task.answers) for text, ok in zip(texts, done, strict=True)],
            )
    values = {"score": [episode.reward.outcome for episode in episodes]} | values
    measures = {name: fmean(some) for name, some in values.items() if some}
    measures["pass"] = float(max(values["score"]) >= 1)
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
