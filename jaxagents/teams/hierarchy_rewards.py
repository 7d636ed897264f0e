"""Holds MultiAgent-OPD's rewards, which give each role a local reward of its own.

The outcome is the score of the Answerer's first candidate. The team score, which the other roles
are paid from, is that of its best candidate.
"""

from dataclasses import replace
from statistics import fmean

from jaxagents.scorers.evidence import evidence_recall
from jaxagents.scorers.table import scores_answers
from jaxagents.teams.answers import answer_reward
from jaxagents.teams.hierarchy import Inquiry
from jaxagents.types.tree import Episode, Reward, Task


@scores_answers
def cascade_reward(
    episode: Episode,
    task: Task,
    *,
    metric: str = "em",
    scorer: str | None = None,
    team_weight: float = 0.9,
    search_weight: float = 0.1,
    enough_searches: int = 2,
    format_penalty: float = 1.0,
) -> Reward:
    """Scores `cascade_team`. Each of the Answerer's candidates earns its own score.

    The Searcher earns `team_weight * team score + search_weight * bonus`, where the bonus is
    `min(searches / enough_searches, 1)` if its report is well formed, and otherwise 0.

    Args:
        metric, scorer: How a candidate is scored, as in `answer_reward`.
        format_penalty: What a malformed report costs, or a candidate that is empty or cut off.

    Example:
        jaxagents train cmas:demo --workdir runs/cmas --config.reward_options.search_weight=0
    """
    reward, local = _score_candidates(episode, task, metric, scorer, format_penalty)
    (report,) = episode.result.reports
    bonus = min(len(report.results) / enough_searches, 1) if report.well_formed else 0.0
    local[episode.calls_of("searcher")[-1]] = {
        "team": team_weight * reward.parts["team"],
        "searches": search_weight * bonus,
        "format": 0.0 if report.well_formed else -format_penalty,
    }
    return replace(reward, local=local)


@scores_answers
def leader_reward(
    episode: Episode,
    task: Task,
    *,
    metric: str = "em",
    scorer: str | None = None,
    team_weight: float = 0.9,
    search_weight: float = 0.1,
    enough_steps: int = 6,
    format_penalty: float = 1.0,
    searcher_team_weight: float = 0.0,
    searcher_format_weight: float = 0.0,
) -> Reward:
    """Scores `leader_team`. Each of the Answerer's candidates earns its own score.

    The Leader earns `team_weight * team score + search_weight * min(C / enough_steps, 1)`, where C
    counts the steps in which any Searcher searched.

    Args:
        metric, scorer: How a candidate is scored, as in `answer_reward`.
        format_penalty: What the Leader's malformed last reply costs, or a candidate that is empty
            or cut off.
        searcher_team_weight: The share of the team score that each Searcher earns.
        searcher_format_weight: What a Searcher earns for a well-formed report. These two are for
            Prompted Critic. The credit rule `teacher`, which `opd` has, ignores all rewards.

    Example:
        jaxagents train opd:demo --workdir runs/opd --config.reward_options.format_penalty=0.2
    """
    reward, local = _score_candidates(episode, task, metric, scorer, format_penalty)
    inquiry: Inquiry = episode.result
    if leader_calls := episode.calls_of("leader"):
        local[leader_calls[-1]] = {
            "team": team_weight * reward.parts["team"],
            "searches": search_weight * min(inquiry.searching_steps / enough_steps, 1),
            "format": 0.0 if inquiry.leader_well_formed else -format_penalty,
        }
    for calls, report in zip(episode.trajectories_of("searcher"), inquiry.reports, strict=True):
        local[calls[-1]] = {
            "team": searcher_team_weight * reward.parts["team"],
            "format": searcher_format_weight if report.well_formed else 0.0,
        }
    return replace(reward, local=local)


def _score_candidates(
    episode: Episode, task: Task, metric: str, scorer: str | None, format_penalty: float
) -> tuple[Reward, dict]:
    """Returns the first candidate's reward with the team's parts, and each one's local rewards."""
    rewards, local = [], {}
    for call in episode.calls_of("answerer"):
        rewards.append(answer_reward(Episode(call.reply), task, metric=metric, scorer=scorer))
        penalty = 0.0 if call.reply.text and not call.reply.cut else -format_penalty
        local[call] = {"score": rewards[-1].outcome, "format": penalty}
    reports = episode.result.reports
    parts = {
        **rewards[0].parts,
        "team": max(reward.outcome for reward in rewards),
        "subtasks": len(reports),
        "searches": fmean(len(report.results) for report in reports) if reports else 0,
    }
    if task.evidence:
        passages = [passage for report in reports for passage in report.passages]
        parts["recall"] = evidence_recall(passages, task.evidence)
    return replace(rewards[0], parts=parts), local
