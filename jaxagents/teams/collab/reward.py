"""The joint reward, which trades quality against speed and the cost of coordination."""

from collections.abc import Mapping

from jaxagents.teams.collab.rounds import Work
from jaxagents.types.tree import Call, Episode, Reward


def critical_path(episode: Episode) -> int:
    """Tokens generated along the longest chain of dependent calls."""
    reached: dict[Call, int] = {}
    for call in episode.calls:
        before = max((reached[parent] for parent in call.parents), default=0)
        reached[call] = before + len(call.reply.ids)
    return max(reached.values(), default=0)


def joint_reward(
    episode: Episode,
    quality: float,
    parts: Mapping[str, float],
    speed: float,
    talk: float,
    rule: float,
) -> Reward:
    """`quality * (1 - speed * critical path - talk * coordination) - rule * invalid actions`.

    Costs scale with quality, or quitting at once would beat an honest try that failed.
    """
    work: Work = episode.result
    counts, turns = work.workspace.counts, max(work.workspace.counts["turns"], 1)
    path = min(critical_path(episode) / work.token_budget, 1)
    wasted = (counts["redundant"] + counts["conflicting"]) / turns
    coordination = min(counts["message_tokens"] / work.token_budget + wasted, 1)
    outcome = quality * (1 - speed * path - talk * coordination) - rule * counts["invalid"]
    logged = {
        "quality": quality,
        **parts,
        "critical_path": path,
        "coordination": coordination,
        "valid_actions": 1 - counts["invalid"] / turns,
        **{
            name: counts[name] for name in ("invalid", "redundant", "conflicting", "message_tokens")
        },
        "generated": sum(len(call.reply.ids) for call in episode.calls),
        "finalized": work.workspace.ending == "finalize",
    }
    return Reward(outcome, logged, metric="joint reward" if speed or talk or rule else "quality")
