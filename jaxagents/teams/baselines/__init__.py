"""Holds the single agents that teams are compared with, and their reward."""

from dataclasses import replace

from jaxagents.rollout.team import Team
from jaxagents.scorers.evidence import evidence_recall
from jaxagents.scorers.table import scores_answers
from jaxagents.teams.answers import answer_reward
from jaxagents.teams.hierarchy.searcher import STYLES, Job, Searched, search_loop
from jaxagents.teams.prompting import style_named, with_system_message
from jaxagents.types.tree import Episode, Reward, Task


async def retrieve_then_answer(
    team: Team,
    task: Task,
    *,
    prompts: str = "full",
    hits: int = 3,
    passage_tokens: int | None = None,
) -> Searched:
    """Searches once for the question itself, and has the role `answerer` answer from the hits.

    Args:
        prompts: The style of the prompts: full, guided, quoted or terse.
        hits: How many passages to retrieve. With 0 it answers directly, and needs no corpus.
        passage_tokens: How much of each passage it sees. By default, all that fits.

    Example:
        jaxagents train retrieve_answer:small --workdir runs/rag --config.team_options.hits=2
    """
    style = style_named(STYLES, prompts)(passage_tokens)
    passages = await team.search(task.question, hits) if hits else []
    prompt = style.answerer(task.question, passages)
    reply = await with_system_message(team, task).ask("answerer", prompt, **style.answer_options)
    return Searched(reply.text, [passages] if hits else [], well_formed=bool(reply.text))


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
    """Runs Search-R1's one role, `agent`, which searches in a growing context and then answers.

    Args:
        prompts: The style of the prompts: full, guided, quoted or terse.
        searches: How many searches it may make.
        hits: How many passages each search gives.
        condense: Makes it Search-o1, in which the role `condenser` sums up each search's passages,
            and the agent reads only that.
        passage_tokens: How much of each passage a role sees. By default, all that fits.

    Example:
        jaxagents train search_r1:small --workdir runs/r1 --config.team_options.searches=3
    """
    style = style_named(STYLES, prompts)(passage_tokens)
    job = Job("agent", task.question, "answer")
    return await search_loop(with_system_message(team, task), style, job, searches, hits, condense)


@scores_answers
def searched_reward(
    episode: Episode, task: Task, *, metric: str = "em", scorer: str | None = None
) -> Reward:
    """Scores a single agent's answer. `metric` and `scorer` are as in `answer_reward`.

    It also logs `searches`, `well_formed`, and for a task with evidence, the `recall` of that.

    Example:
        jaxagents train search_r1:demo --workdir runs/r1 --config.reward_options.metric=squad_f1
    """
    result: Searched = episode.result
    reward = answer_reward(episode, task, metric=metric, scorer=scorer)
    parts = {**reward.parts, "searches": len(result.results), "well_formed": result.well_formed}
    if task.evidence:
        parts["recall"] = evidence_recall(result.passages, task.evidence)
    return replace(reward, parts=parts)
