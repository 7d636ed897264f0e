"""MHGPO's team: a Rewriter writes queries, a Reranker picks passages, and an Answerer answers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxagents.rollout.team import Team
from jaxagents.scorers.evidence import evidence_precision, evidence_recall
from jaxagents.scorers.table import scores_answers
from jaxagents.teams.answers import answer_reward
from jaxagents.teams.prompting import style_named, with_system_message
from jaxagents.teams.search.prompts import STYLES
from jaxagents.types.tree import Episode, Passage, Reward, Task


@dataclass(frozen=True)
class Findings:
    """Holds what each role of `search_team` produced. As text, it is the answer."""

    answer: str
    queries: Sequence[str]
    """These are all that the Rewriter wrote, even if it wrote more than were searched."""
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
    """Answers a question in one round of search, by the roles `rewriter`, `reranker`, `answerer`.

    Args:
        prompts: The style of the prompts: full, guided, quoted or terse.
        queries: How many of the Rewriter's lines are searched.
        expand: Each query adds to the words of the question, in place of replacing them.
        hits: How many passages each query gives.
        candidates: How many passages the Reranker sees at most.
        pick: The Reranker chooses exactly this many. With 0 it writes any list of numbers.
        passage_tokens: How much of each passage the Answerer sees. By default, all that fits.

    Example:
        jaxagents train mhgpo:small --workdir runs/mhgpo --config.team_options.pick=2
    """
    style = style_named(STYLES, prompts)
    prompt = style.rewriter(task.question, queries)
    reply = await team.ask("rewriter", prompt, **style.query_options)
    written = style.queries_in(reply.text)

    searched = written[:queries]
    if expand:
        searched = [f"{task.question} {query}" for query in searched or [""]]
    retrieved = (await team.search(searched, hits))[:candidates]

    picked, well_formed = [], True
    if retrieved:
        prompt = style.reranker(task.question, retrieved)
        if pick:
            labels, count = style.labels(retrieved), min(pick, len(retrieved))
            indices = (await team.ask("reranker", prompt, choices=labels, pick=count)).picked
        else:
            reply = await team.ask("reranker", prompt, **style.pick_options)
            indices, well_formed = parse_picks(reply.text, retrieved)
        picked = [retrieved[index] for index in indices]

    prompt = style.answerer(task.question, picked, passage_tokens)
    answer = await with_system_message(team, task).ask("answerer", prompt, **style.answer_options)
    return Findings(answer.text, written, retrieved, picked, well_formed)


def parse_picks(text: str, passages: Sequence[Passage]) -> tuple[tuple[int, ...], bool]:
    """Returns the indices of the passages that a reply such as "2, 5" picks, and if it is valid.

    A valid reply names at least one passage, names none twice, and holds nothing else.
    """
    items = re.findall(r"[^\s,\[\]]+", text.removesuffix("."))
    index_of = {str(index + 1): index for index in range(len(passages))}
    indices = tuple(dict.fromkeys(index_of[item] for item in items if item in index_of))
    return indices, 0 < len(indices) == len(items)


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
    """Scores `search_team`'s answer, and gives each role its own penalty for a bad format.

    For a task with evidence it also logs the search's `recall` and the Reranker's `precision`.

    Args:
        metric, scorer: How the answer is scored, as in `answer_reward`.
        query_penalty: What the Rewriter loses if it writes more than `max_queries` queries.
        pick_penalty: What the Reranker loses for a malformed, repeated or unknown number.
        answer_penalty: What the Answerer loses for no words, or more than `max_answer_words`.

    Example:
        jaxagents train mhgpo:demo --workdir runs/mhgpo --config.reward_options.answer_penalty=0
    """
    findings: Findings = episode.result
    reward = answer_reward(episode, task, metric=metric, scorer=scorer)
    parts = dict(reward.parts)
    if task.evidence:
        parts["recall"] = evidence_recall(findings.retrieved, task.evidence)
        parts["precision"] = evidence_precision(findings.picked, task.evidence)
    is_short = len(findings.answer.split()) <= max_answer_words
    penalties = {
        "rewriter": query_penalty if len(findings.queries) > max_queries else 0,
        "reranker": 0 if findings.picks_well_formed else pick_penalty,
        # Were an empty answer free, silence would be the easiest way to avoid this penalty.
        "answerer": 0 if is_short and re.search(r"\w", findings.answer) else answer_penalty,
    }
    local: dict = {role: {"format": float(-penalty)} for role, penalty in penalties.items()}
    return replace(reward, parts=parts, local=local)
