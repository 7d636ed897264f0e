"""Roles plan a text, draft its sections from a source, confirm facts, review and integrate."""

from collections.abc import Sequence

from jaxagents.rollout.team import Team
from jaxagents.teams.collab.prompts import STYLES
from jaxagents.teams.collab.reward import joint_reward
from jaxagents.teams.collab.rounds import Work, cast_of, collaborate, turn_order
from jaxagents.teams.collab.workspace import Action, Workspace
from jaxagents.teams.collab.writing_quality import writing_quality
from jaxagents.teams.styles import style_named
from jaxagents.teams.system_message import with_system_message
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Episode, Reward, Task

CHECKS = ("review", "confirm")


def writing_workspace(task: Task, sections: Sequence[str], terse: bool = False) -> Workspace:
    if not (source := task.info.get("source")):
        raise UserError("A writing task needs a source: an `abstract`, or `source` in its info.")
    brief = (
        f"Write a short article together, in your own words.\n\nTitle: {task.question}\n"
        f"Source: {source}"
    )
    return Workspace(source if terse else brief, list(sections))


async def writing_team(
    team: Team,
    task: Task,
    *,
    prompts: str = "full",
    writers: int = 3,
    sections: Sequence[str] = ("problem", "method", "results"),
    schedule: str = "parallel",
    rounds: int = 8,
    tokens: int = 2048,
    message_tokens: int = 64,
) -> Work:
    """A planner, some writers and a reviewer."""
    workspace = writing_workspace(task, sections, terse=prompts == "terse")

    async def tools(action: Action, text: str) -> str:
        hits = await team.search(text, 1) if action.verb == "confirm" else []
        return " ".join(word for hit in hits for word in str(hit).split()[:60])

    order = turn_order(cast_of("writer", writers, "reviewer", CHECKS), schedule, rounds)
    style = style_named(STYLES, prompts)(False, message_tokens)
    await collaborate(with_system_message(team, task), workspace, order, style, tools, tokens)
    text = "\n\n".join(f"## {name}\n{content.text}" for name, content in workspace.product.items())
    return Work(text, workspace, tokens)


def writing_reward(
    episode: Episode,
    task: Task,
    *,
    speed_weight: float = 0.1,
    talk_weight: float = 0.1,
    rule_weight: float = 0.02,
    min_words: int = 15,
    max_words: int = 120,
) -> Reward:
    workspace = episode.result.workspace
    sections = {name: content.text for name, content in workspace.product.items()}
    parts = writing_quality(sections, workspace.parts, task.info["source"], min_words, max_words)
    quality = parts.pop("quality")
    return joint_reward(episode, quality, parts, speed_weight, talk_weight, rule_weight)
