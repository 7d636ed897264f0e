"""MultiAgent-OPD's rewards. The outcome is one candidate's score, and each role has its own."""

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
    """The Searcher earns `0.9 * team score + 0.1 * b`, where b grows with its searches."""
    reward, local = _of_answerer(episode, task, metric, scorer, format_penalty)
    (report,) = episode.result.reports
    bonus = min(len(report.results) / enough_searches, 1) * report.well_formed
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
    """The Leader earns `0.9 * team score + 0.1 * min(C, 6) / 6`, where C counts searching steps.

    The Searchers' weights are for Prompted Critic. A teacher's credit ignores all rewards.
    """
    reward, local = _of_answerer(episode, task, metric, scorer, format_penalty)
    inquiry: Inquiry = episode.result
    for call in episode.calls_of("leader")[-1:]:
        local[call] = {
            "team": team_weight * reward.parts["team"],
            "searches": search_weight * min(inquiry.searching_steps / enough_steps, 1),
            "format": 0.0 if inquiry.leader_well_formed else -format_penalty,
        }
    for trajectory, report in zip(
        episode.trajectories_of("searcher"), inquiry.reports, strict=True
    ):
        local[trajectory[-1]] = {
            "team": searcher_team_weight * reward.parts["team"],
            "format": searcher_format_weight * report.well_formed,
        }
    return replace(reward, local=local)


def _of_answerer(
    episode: Episode, task: Task, metric: str, scorer: str | None, penalty: float
) -> tuple[Reward, dict]:
    """Each candidate earns its own score. The team's is that of the best."""
    inquiry: Inquiry = episode.result
    rewards = [
        answer_reward(Episode(text), task, metric=metric, scorer=scorer)
        for text in inquiry.candidates
    ]
    local = {
        call: {
            "score": own.outcome,
            "format": 0.0 if call.reply.text and not call.reply.cut else -penalty,
        }
        for call, own in zip(episode.calls_of("answerer"), rewards, strict=True)
    }
    reports = inquiry.reports
    parts = {
        **rewards[0].parts,
        "team": max(own.outcome for own in rewards),
        "subtasks": len(reports),
        "searches": fmean(len(report.results) for report in reports) if reports else 0,
    }
    if task.evidence:
        found = [passage for report in reports for passage in report.passages]
        parts["recall"] = evidence_recall(found, task.evidence)
    return replace(rewards[0], parts=parts), local
