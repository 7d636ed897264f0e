"""Decides whether two runs' latest scores were taken in the same way, and so may be compared."""

from collections.abc import Mapping
from typing import Any

from jaxagents.runs.logs.reader import LoggedRun, called_roles
from jaxagents.runs.logs.scores import UNNAMED_METRIC, is_clear_change, is_no_change, score_changes

_OF_A_SET = {
    "sampled": "one is sampled and the other greedy",
    "samples": "they have other numbers of samples",
    "metric": "they have other metrics",
}
_OTHER_REWARDS = "they have other rewards, or other options of the reward"


def why_incomparable(run: LoggedRun, other: LoggedRun) -> str:
    """Returns how the two runs' scoring differs, or an empty string if it does not."""
    if run.latest_scores.keys() != other.latest_scores.keys():
        for field, reason in _OF_A_SET.items():
            if _values(run, field) != _values(other, field):
                return reason
        return "they are of other tasks"
    return why_scored_otherwise(run, other)


def why_scored_otherwise(run: LoggedRun, other: LoggedRun) -> str:
    """Returns how the scoring differs on the evaluation sets that both runs have, if it does."""
    roles = {"", *(called_roles(run.metrics) & called_roles(other.metrics))}
    if True in _values(run, "sampled") and _sampling(run, roles) != _sampling(other, roles):
        return "they are sampled with another temperature, top_p or top_k"
    measured = _rewards_agree_at_step_0(run, other)
    rewards_agree = _rewards_are_declared_alike(run, other) if measured is None else measured
    return "" if rewards_agree else _OTHER_REWARDS


def _rewards_agree_at_step_0(run: LoggedRun, other: LoggedRun) -> bool | None:
    """Returns what the scores of step 0 show about the two rewards, or None if they show nothing.

    The rewards agree if each task got the same score from both, unless all tasks got one score.
    They differ if the teams gave the same results, and those clearly earned other scores.
    """
    changes: list[float] = []
    scores_vary, same_results = False, True
    for key in run.latest_scores.keys() & other.latest_scores.keys():
        ours, theirs = run.latest_scores[key][0], other.latest_scores[key][0]
        if ours["step"] or theirs["step"]:
            return None
        renamed = [item | {"way": ours["way"]} for item in other.items(theirs)]
        changes += score_changes(run.items(ours), renamed)
        scores_vary |= ours["score_se"] > 0
        same_results &= "results" in ours and ours["results"] == theirs.get("results")
    if changes and scores_vary and is_no_change(changes):
        return True
    return False if same_results and is_clear_change(changes) else None


def _rewards_are_declared_alike(run: LoggedRun, other: LoggedRun) -> bool:
    sources = [run.inputs.get("reward"), other.inputs.get("reward")]
    has_one_name = run.config["reward"] == other.config["reward"]
    is_one_function = sources[0] == sources[1] if all(sources) else has_one_name
    if is_one_function and _reward_settings(run) == _reward_settings(other):
        return True
    # Different teams need different rewards, which say what they measure in `Reward.metric`.
    has_one_team = run.config["team"] == other.config["team"]
    is_variant = has_one_team and (has_one_name or is_one_function)
    return not is_variant and UNNAMED_METRIC not in _values(run, "metric")


def _reward_settings(run: LoggedRun) -> tuple[dict[str, Any], Any]:
    """Returns the options that the reward has in an evaluation, and the settings of its judge."""
    options: dict[str, Any] = {}
    for function, defaults in run.inputs.get("options", {}).items():
        if function.startswith("the reward"):
            options |= defaults
    options |= run.config["reward_options"] | run.config["eval"]["reward_options"]
    return options, run.config["roles"].get("judge")


def _sampling(run: LoggedRun, roles: set[str]) -> Mapping[str, list]:
    settings = {role: run.config["role"] | run.config["roles"].get(role, {}) for role in roles}
    keys = ("temperature", "top_p", "top_k")
    return {role: [settings[role][key] for key in keys] for role in roles}


def _values(run: LoggedRun, field: str) -> set:
    return {lines[-1][field] for lines in run.latest_scores.values()}
