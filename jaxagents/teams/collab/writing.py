"""Roles plan a text, draft its sections from a source, confirm facts, review and integrate."""

import re
from collections.abc import Sequence
from itertools import pairwise

from jaxagents.rollout.team import Team
from jaxagents.teams.collab.prompts import STYLES
from jaxagents.teams.collab.rounds import Work, cast_of, collaborate, joint_reward, turn_order
from jaxagents.teams.collab.workspace import Action, Workspace
from jaxagents.teams.collab.writing_quality import writing_quality
from jaxagents.teams.prompting import style_named, with_system_message
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Episode, Reward, Task

CHECKS = ("review", "confirm")


def writing_workspace(task: Task, sections: Sequence[str], terse: bool = False) -> Workspace:
    """Returns an empty workspace with a part for each section."""
    if not (source := task.info.get("source")):
        raise UserError("A writing task needs a source: an `abstract`, or `source` in its info.")
    request = "Write a short article together, in your own words."
    brief = f"{request}\n\nTitle: {task.question}\nSource: {source}"
    shares = {
        section: f"Title: {task.question}\nSource: {share}"
        for section, share in zip(sections, _shares(source, len(sections)), strict=True)
    }
    return Workspace(source if terse else brief, list(sections), shares=shares)


def _shares(source: str, count: int) -> list[str]:
    """Cuts a text into `count` runs of sentences. If it has too few, neighbours get the same."""
    sentences = re.split(r"(?<=[.!?]) ", " ".join(source.split()))
    cuts = [len(sentences) * number // count for number in range(count)] + [len(sentences)]
    return [" ".join(sentences[start : max(end, start + 1)]) for start, end in pairwise(cuts)]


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
    scribe: str = "",
) -> Work:
    """Writes an article with the roles `planner`, `writer1`, `writer2` and so on, and `reviewer`.

    The task's question is its title, and `task.info["source"]` is the text to retell. The reviewer
    confirms a fact by searching the run's corpus.

    Args:
        prompts: The style of the prompts: full, guided or terse.
        writers: How many writers there are.
        sections: The names of the article's sections, in order.
        schedule: Who acts in a round: all roles at once (parallel), the roles in turn (sequential),
            or one role `agent` with every action (solo). Each has the same number of turns.
        rounds: How many turns each role gets at most.
        tokens: The work ends after the round in which the team has generated this many.
        message_tokens: The limit for any text but a draft or a repair, such as a plan or a review.
        scribe: A role that writes every text for the others. Freeze it to train only their choices.

    Example:
        jaxagents train collab_writing:demo --workdir runs/text --config.team_options.schedule=solo
    """
    workspace = writing_workspace(task, sections, terse=prompts == "terse")

    async def tools(action: Action, text: str) -> str:
        hits = await team.search(text, 1) if action.verb == "confirm" else []
        return " ".join(word for hit in hits for word in str(hit).split()[:60])

    order = turn_order(cast_of("writer", writers, "reviewer", CHECKS), schedule, rounds)
    style = style_named(STYLES, prompts)(message_tokens, is_code=False, scribe=scribe)
    await collaborate(with_system_message(team, task), workspace, order, style, tools, tokens)
    text = "\n\n".join(f"## {name}\n{content}" for name, content in workspace.product.items())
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
    """Scores `writing_team`. Quality is judged by rules, from the accepted sections and the source.

    Args:
        speed_weight: The share of the quality that the longest critical path costs.
        talk_weight: The share of the quality that the most coordination costs.
        rule_weight: What each invalid action costs. docs/methods.md has the whole formula.
        min_words, max_words: A section whose length is outside this range loses in proportion.

    Example:
        jaxagents train collab_writing:demo --workdir runs/text --config.reward_options.min_words=6
    """
    workspace, source = episode.result.workspace, task.info["source"]
    measures = writing_quality(workspace.product, workspace.parts, source, (min_words, max_words))
    return joint_reward(episode, measures, speed_weight, talk_weight, rule_weight)
