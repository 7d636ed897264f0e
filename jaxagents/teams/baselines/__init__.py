"""The single agents that teams are compared with."""

from dataclasses import replace

from jaxagents.rollout.team import Team
from jaxagents.scorers.evidence import evidence_recall
from jaxagents.scorers.table import scores_answers
from jaxagents.teams.answers import answer_reward
from jaxagents.teams.hierarchy.loop_prompts import STYLES, Job
from jaxagents.teams.hierarchy.search_loop import Searched, search_loop
from jaxagents.teams.styles import style_named
from jaxagents.teams.system_message import with_system_message
from jaxagents.types.tree import Episode, Reward, Task


async def retrieve_then_answer(
    team: Team,
    task: Task,
    *,
    prompts: str = "full",
    hits: int = 3,
    passage_tokens: int | None = None,
) -> Searched:
    """One search for the question itself. With no hits it answers directly, and needs no corpus."""
    style = style_named(STYLES, prompts)(passage_tokens)
    results = [await team.search(task.question, hits)] if hits else []
    prompt = style.answerer(task.question, results[0] if hits else [])
    reply = await with_system_message(team, task).ask("answerer", prompt, **style.answer_options())
    return Searched(reply.text, results, bool(reply.text))


async def searching_agent(
    team: Team,
    task: Task,
    *,
    prompts: str = "full",
    searches: int = 4,
    hits: int = 3,
    condense: bool = False,
    passage_tokens: int | None = None,
) -> Searched:
    """Search-R1's agent. With `condense`, Search-o1's, for which a separate call reads the hits."""
    style, job = style_named(STYLES, prompts)(passage_tokens), Job("agent", task.question, "answer")
    team = with_system_message(team, task)
    return await search_loop(team, style, job, searches=searches, hits=hits, condense=condense)


@scores_answers
def searched_reward(
    episode: Episode, task: Task, *, metric: str = "em", scorer: str | None = None
) -> Reward:
    found: Searched = episode.result
    reward = answer_reward(episode, task, metric=metric, scorer=scorer)
    parts = {**reward.parts, "searches": len(found.results), "well_formed": found.well_formed}
    if task.evidence:
        parts["recall"] = evidence_recall(found.passages, task.evidence)
    return replace(reward, parts=parts)
