"""MHGPO's team: a Rewriter writes queries, a Reranker picks passages, and an Answerer answers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxagents.rollout.team import Team
from jaxagents.scorers.evidence import evidence_precision, evidence_recall
from jaxagents.scorers.table import scores_answers
from jaxagents.teams.answers import answer_reward
from jaxagents.teams.search.prompts import STYLES
from jaxagents.teams.styles import style_named
from jaxagents.teams.system_message import with_system_message
from jaxagents.types.tree import Episode, Passage, Reward, Task


@dataclass(frozen=True)
class Findings:
    answer: str
    queries: Sequence[str]
    retrieved: Sequence[Passage]
    picked: Sequence[Passage]
    picks_well_formed: bool

    def __str__(self) -> str:
        return self.answer


async def search_team(
    team: Team,
    task: Task,
    *,
    prompts: str = "full",
    queries: int = 4,
    expand: bool = False,
    hits: int = 5,
    candidates: int = 20,
    pick: int = 0,
    passage_tokens: int | None = None,
) -> Findings:
    """One round of search.

    Args:
        prompts: The style of the prompts: full, guided, quoted or terse.
        queries: How many of the Rewriter's lines are searched.
        expand: Each query adds to the words of the question, in place of replacing them.
        hits: Passages for each query.
        candidates: Passages that the Reranker sees at most.
        pick: The Reranker chooses exactly this many. With 0 it writes any list of numbers.
        passage_tokens: How much of each passage the Answerer sees.
    """
    style = style_named(STYLES, prompts)
    prompt = style.rewriter(task.question, queries)
    rewritten = await team.ask("rewriter", prompt, prefix=style.query_prefix, stop=style.query_stop)
    written = [line.strip() for line in rewritten.text.splitlines() if line.strip()]

    searched = written[:queries]
    if expand:
        searched = [f"{task.question} {query}" for query in searched or [""]]
    retrieved = (await team.search(searched, hits))[:candidates]

    picked, well_formed = [], True
    if retrieved:
        prompt = style.reranker(task.question, retrieved)
        if pick:
            labels, count = style.labels(retrieved), min(pick, len(retrieved))
            chosen = (await team.ask("reranker", prompt, choices=labels, pick=count)).picked
        else:
            chosen, well_formed = parse_picks((await team.ask("reranker", prompt)).text, retrieved)
        picked = [retrieved[index] for index in chosen]

    prompt = style.answerer(task.question, picked, passage_tokens)
    team = with_system_message(team, task)
    answer = await team.ask("answerer", prompt, prefix=style.answer_prefix, stop=style.answer_stop)
    return Findings(answer.text, written, retrieved, picked, well_formed)


def parse_picks(text: str, passages: Sequence[Passage]) -> tuple[tuple[int, ...], bool]:
    """The indices that a list such as "2, 5" names, and whether it names nothing else."""
    items = re.findall(r"[^\s,\[\]]+", text.removesuffix("."))
    index_of = {str(index + 1): index for index in range(len(passages))}
    chosen = tuple(dict.fromkeys(index_of[item] for item in items if item in index_of))
    return chosen, 0 < len(chosen) == len(items)


@scores_answers
def search_reward(
    episode: Episode,
    task: Task,
    *,
    metric: str = "hotpotqa_f1",
    scorer: str | None = None,
    max_queries: int = 4,
    max_answer_words: int = 30,
    query_penalty: float = 0.5,
    pick_penalty: float = 0.5,
    answer_penalty: float = 1.0,
) -> Reward:
    """The answer's score, with a format penalty that stays with the role that earned it."""
    found: Findings = episode.result
    reward = answer_reward(episode, task, metric=metric, scorer=scorer)
    parts = dict(reward.parts)
    if task.evidence:
        parts["recall"] = evidence_recall(found.retrieved, task.evidence)
        parts["precision"] = evidence_precision(found.picked, task.evidence)
    short = len(found.answer.split()) <= max_answer_words
    penalties = {
        "rewriter": query_penalty if len(found.queries) > max_queries else 0,
        "reranker": 0 if found.picks_well_formed else pick_penalty,
        # Were an empty answer free, silence would be the easiest way to avoid this penalty.
        "answerer": 0 if short and re.search(r"\w", found.answer) else answer_penalty,
    }
    local: dict = {role: {"format": float(-penalty)} for role, penalty in penalties.items()}
    return replace(reward, parts=parts, local=local)
