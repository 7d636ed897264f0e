"""`diagnose`: which roles decide the outcome, could do better, and have learned."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean, variance
from typing import Any

import numpy as np

from jaxagents.config.overrides import with_defaults
from jaxagents.config.recipes import Recipe
from jaxagents.credit.failures import failure_outcome, score_failures
from jaxagents.credit.influence import Estimate, gain_of_the_best, variance_between
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.resampling import Probe, start_probes
from jaxagents.rollout.runner import Rollout, roll_out
from jaxagents.runs.diagnosis import concerns, keep, verdict
from jaxagents.runs.logged import LoggedRun
from jaxagents.runs.signs import warnings_so_far
from jaxagents.support.progress import counting
from jaxagents.support.secrets import masking_errors
from jaxagents.training.data_checks import check_sets
from jaxagents.training.datasets import Dataset, read_datasets, refuse_tasks_in_memory
from jaxagents.training.health import refuse_outages
from jaxagents.training.trained import TrainedTeam, run_or_recipe
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Episode, Task

_TASKS_AT_ONCE = 32


@dataclass
class _Trial:
    """One task's episodes. The probes start from the first."""

    task: Task
    episodes: list[Episode] = field(default_factory=list)
    probes: dict[str, Probe] = field(default_factory=dict)
    reverted: dict[str, list[Episode]] = field(default_factory=dict)
    """By the role that had its step 0 weights."""

    def __iter__(self) -> Iterator[Episode]:
        rows = (row for probe in self.probes.values() for row in probe.episodes)
        return (one for row in (self.episodes, *rows, *self.reverted.values()) for one in row)


@masking_errors()
def diagnose(
    source: Recipe,
    overrides: Mapping[str, Any] | None = None,
    *,
    data: Any = None,
    step: int | str | None = None,
    tasks: int = 128,
    replies: int = 4,
    trust: bool = False,
) -> dict[str, Any]:
    """Each role's influence, headroom and contribution, with 95% intervals and a verdict.

    Args:
        source: A run folder, or a recipe whose team is then untrained.
        data: By default the training data, so that no test question steers a choice.
        tasks: How many are drawn from it.
        replies: How many are sampled at a call, and how many episodes a task gets.
    """
    if min(tasks, replies) < 2:
        raise UserError("A diagnosis needs at least 2 tasks and 2 replies.")

    def team_with(changes: Mapping[str, Any]) -> TrainedTeam:
        return run_or_recipe(source, {**(overrides or {}), **changes}, step, trust)

    team = team_with({})
    step, folder, config, sets = team.step, team._folder, team.config, _sets(team, data)
    pool = [task for one in sets for task in one.tasks]
    trials = list(map(_Trial, random.Random(config.seed).sample(pool, min(tasks, len(pool)))))
    rollout_config = _rollout_config(team, sets)
    played = _play("Resampling", team, rollout_config, trials, replies, probing=True)
    for trial, episodes in zip(trials, played, strict=True):
        trial.episodes = episodes
    roles = list(dict.fromkeys(role for trial in trials for role in trial.probes))
    trained = [role for role in roles if rollout_config.role(role).trained]
    corpora = team._corpora
    for role in trained if step else ():
        team = team_with({f"roles.{role}.weights": "frozen"})  # The last one's memory goes first.
        team._corpora = corpora
        played = _play(f"{role} at step 0", team, _rollout_config(team, sets), trials, replies)
        for trial, episodes in zip(trials, played, strict=True):
            trial.reverted[role] = episodes

    everything = [episode for trial in trials for episode in trial]
    lowest = min((e.reward.outcome for e in everything if e.status == "done"), default=None)
    if lowest is None:
        raise UserError(f"No episode finished. The first says: {everything[0].error}")
    score_failures(everything, failure_outcome(config.rollout.failure_reward, lowest))
    logged = folder and LoggedRun(folder.path)
    found = {
        "step": step,
        "data": [one.name for one in sets],
        "training_questions": data is None,
        "tasks": len(trials),
        "replies": replies,
        "score": fmean(x for trial in trials for x in _outcomes(trial.episodes, "")),
        "excluded": sum(e.status == "excluded" for trial in trials for e in trial.episodes),
        "roles": [_of_role(role, role in trained, trials) for role in roles],
        "warnings": list(warnings_so_far(logged, step).values()) if logged else [],
    }
    if folder and not any(key.startswith(("role", "team", "reward")) for key in overrides or {}):
        keep(found, folder)
    return found


def _sets(team: TrainedTeam, data: Any) -> list[Dataset]:
    sources = with_defaults({"data.train": team.config.data.train if data is None else data})
    refuse_tasks_in_memory("data.train", sources["data"]["train"])
    if not (sets := read_datasets(sources["data"]["train"], team.config)):
        raise UserError("There is no data to diagnose on. Name some.")
    team._team.check_reward()
    check_sets(team.config, sets, [])
    return sets


def _rollout_config(team: TrainedTeam, sets: Sequence[Dataset]) -> RolloutConfig:
    """As in training, since that is where a role has to learn."""
    own = team._team.rollout_config(team._models.chats, training=True)
    return replace(own, open_search=team._corpora.for_sets(sets).open)


def _play(
    title: str,
    team: TrainedTeam,
    config: RolloutConfig,
    trials: Sequence[_Trial],
    count: int,
    probing: bool = False,
) -> list[list[Episode]]:
    def rollout(index: int, sample: int) -> Rollout:
        trial, key = trials[index], (team.config.seed, "diagnose", index, sample)
        probe: Callable = partial(start_probes, trial.probes, count)
        return Rollout(trial.task, key, then=probe if probing and not sample else None)

    engine, trees = team._sampler, []
    with counting(title, len(trials)) as advance:
        for start in range(0, len(trials), _TASKS_AT_ONCE):
            some = range(len(trials))[start : start + _TASKS_AT_ONCE]
            trees += roll_out(config, engine, [rollout(n, k) for n in some for k in range(count)])
            refuse_outages(trees, team.config.rollout.max_excluded)
            advance(by=len(some))
    episodes = [tree.episodes[0] for tree in trees]
    return [episodes[start : start + count] for start in range(0, len(episodes), count)]


def _outcomes(episodes: Sequence[Episode], role: str) -> list[float]:
    return [e.reward.outcome_of(role) for e in episodes if e.status != "excluded"]


def _of_role(role: str, is_trained: bool, trials: Sequence[_Trial]) -> dict[str, Any]:
    """A task that an outage touched is left out."""
    own, totals, gains, changes, varied = [], [], [], [], []
    for trial in trials:
        if any(episode.status == "excluded" for episode in trial):
            continue
        outcomes, probe = _outcomes(trial.episodes, role), trial.probes.get(role)
        totals.append(variance(outcomes))
        own.append(0.0)
        if probe:
            table = np.array([_outcomes(row, role) for row in probe.episodes])
            own[-1] = probe.calls * variance_between(table)
            gains.append(gain_of_the_best(table))
            varied.append(len(set(probe.replies)) > 1)
        if role in trial.reverted:
            changes.append(fmean(outcomes) - fmean(_outcomes(trial.reverted[role], role)))
    estimates = {
        "influence": Estimate.of_ratio(own, totals),
        "headroom": Estimate.of_mean(gains),
        "contribution": Estimate.of_mean(changes),
    }
    row: dict[str, Any] = {"role": role, "trained": is_trained, "tasks": len(totals)}
    for name, estimate in estimates.items():
        row[name], row[f"{name}_ci"] = estimate or (None, None)
    row["varied"] = fmean(varied or [0])
    return row | {"verdict": verdict(row), "healthy": not concerns(row)}
