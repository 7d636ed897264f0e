"""Measures which roles decide the outcome, could do better, and have learned."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from statistics import fmean, variance
from typing import Any

import numpy as np

from jaxagents.assembly.corpora import Corpora
from jaxagents.assembly.data_checks import check_sets
from jaxagents.assembly.datasets import Dataset, read_named_sets
from jaxagents.assembly.episode_checks import refuse_outages
from jaxagents.config.roles import roles_of
from jaxagents.credit.failures import failure_outcome, score_failures
from jaxagents.credit.influence import Estimate, gain_of_the_best, variance_between
from jaxagents.inference.trained import TrainedTeam
from jaxagents.rollout.counterfactual import Probe, start_probes
from jaxagents.rollout.runner import Rollout, roll_out
from jaxagents.runs.diagnosis import concerns, verdict
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.logs.reader import LoggedRun
from jaxagents.runs.logs.signs import warnings_so_far
from jaxagents.support.progress import counting
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Episode, Task

_TASKS_AT_ONCE = 32


@dataclass
class _Trial:
    """Holds one task's episodes. The probes start from the first."""

    task: Task
    episodes: list[Episode] = field(default_factory=list)
    probes: dict[str, Probe] = field(default_factory=dict)
    reverted: dict[str, list[Episode]] = field(default_factory=dict)
    """These are the episodes in which one role had its step 0 weights, by that role."""

    def __iter__(self) -> Iterator[Episode]:
        rows = (row for probe in self.probes.values() for row in probe.episodes)
        return chain(self.episodes, *rows, *self.reverted.values())


def diagnose_team(
    team_with: Callable[[Mapping[str, Any], Corpora | None], TrainedTeam],
    data: Any,
    tasks: int,
    replies: int,
) -> tuple[dict[str, Any], RunFolder | None]:
    """Returns the diagnosis that `jaxagents.diagnose` describes, and the team's run folder.

    `team_with` opens the team with some config keys changed, and with corpora that are open.
    """
    team = team_with({}, None)
    step, folder, config = team.step, team.folder, team.config
    team.setup.team.check_reward()  # This comes first, as the team's code may give the tasks.
    if not (sets := read_named_sets("data.train", data, config)):
        raise UserError("There is no data to diagnose on. Name some.")
    check_sets(config, sets, [])
    pool = [task for dataset in sets for task in dataset.tasks]
    trials = list(map(_Trial, random.Random(config.seed).sample(pool, min(tasks, len(pool)))))
    played = _play("Resampling", team, sets, trials, replies, probing=True)
    for trial, episodes in zip(trials, played, strict=True):
        trial.episodes = episodes
    roles = list(dict.fromkeys(role for trial in trials for role in trial.probes))
    default, named = roles_of(config)
    trained = [role for role in roles if named.get(role, default).trained]
    reverted = trained if step else []
    for role in reverted:
        # Rebinding `team` frees the last one's weights before the next are read.
        team = team_with({f"roles.{role}.weights": "frozen"}, team.setup.corpora)
        played = _play(f"{role} at step 0", team, sets, trials, replies)
        for trial, episodes in zip(trials, played, strict=True):
            trial.reverted[role] = episodes

    everything = [episode for trial in trials for episode in trial]
    lowest = min((e.reward.outcome for e in everything if e.status == "done"), default=None)
    if lowest is None:
        raise UserError(f"No episode finished. The first says: {everything[0].error}")
    score_failures(everything, failure_outcome(config.rollout.failure_reward, lowest))
    logged = folder and LoggedRun(folder.path)
    diagnosis = {
        "step": step,
        "data": [dataset.name for dataset in sets],
        "training_questions": data is None,
        "tasks": len(trials),
        "replies": replies,
        "score": fmean(x for trial in trials for x in _outcomes(trial.episodes, "")),
        "excluded": sum(e.status == "excluded" for trial in trials for e in trial.episodes),
        "roles": [_of_role(role, role in trained, trials) for role in roles],
        "warnings": list(warnings_so_far(logged, step).values()) if logged else [],
    }
    return diagnosis, folder


def _play(
    title: str,
    team: TrainedTeam,
    sets: Sequence[Dataset],
    trials: Sequence[_Trial],
    count: int,
    probing: bool = False,
) -> list[list[Episode]]:
    """Returns `count` episodes of each trial. They run as in training, where a role must learn."""

    def rollout(index: int, sample: int) -> Rollout:
        trial, key = trials[index], (team.config.seed, "diagnose", index, sample)
        probe: Callable = partial(start_probes, trial.probes, count)
        return Rollout(trial.task, key, then=probe if probing and not sample else None)

    config = team.setup.training_rollouts(team.models.chats, sets)
    engine, trees = team.engine, []
    with counting(title, len(trials)) as advance:
        for start in range(0, len(trials), _TASKS_AT_ONCE):
            indices = range(len(trials))[start : start + _TASKS_AT_ONCE]
            trees += roll_out(
                config, engine, [rollout(n, k) for n in indices for k in range(count)]
            )
            refuse_outages(trees, team.config.rollout.max_excluded)
            advance(by=len(indices))
    episodes = [tree.episodes[0] for tree in trees]
    return [episodes[start : start + count] for start in range(0, len(episodes), count)]


def _outcomes(episodes: Sequence[Episode], role: str) -> list[float]:
    return [e.reward.outcome_of(role) for e in episodes if e.status != "excluded"]


def _of_role(role: str, is_trained: bool, trials: Sequence[_Trial]) -> dict[str, Any]:
    """Returns a role's row of the diagnosis. A task that an outage touched is left out."""
    influences, totals, gains, changes, varied = [], [], [], [], []
    for trial in trials:
        if any(episode.status == "excluded" for episode in trial):
            continue
        outcomes, probe = _outcomes(trial.episodes, role), trial.probes.get(role)
        totals.append(variance(outcomes))
        influences.append(0.0)
        if probe:
            table = np.array([_outcomes(row, role) for row in probe.episodes])
            influences[-1] = probe.calls * variance_between(table)
            gains.append(gain_of_the_best(table))
            varied.append(len(set(probe.replies)) > 1)
        if role in trial.reverted:
            changes.append(fmean(outcomes) - fmean(_outcomes(trial.reverted[role], role)))
    estimates = {
        "influence": Estimate.of_ratio(influences, totals),
        "headroom": Estimate.of_mean(gains),
        "contribution": Estimate.of_mean(changes),
    }
    row: dict[str, Any] = {"role": role, "trained": is_trained, "tasks": len(totals)}
    for name, estimate in estimates.items():
        row[name], row[f"{name}_ci"] = estimate or (None, None)
    row["varied"] = fmean(varied or [0])
    return row | {"verdict": verdict(row), "healthy": not concerns(row)}
