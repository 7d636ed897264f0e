"""MultiAgent-OPD's teams: a Searcher and Answerer cascade, and the same under a Leader."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxagents.rollout.team import Team
from jaxagents.teams.hierarchy import leader_prompts, loop_prompts
from jaxagents.teams.hierarchy.loop_prompts import Job
from jaxagents.teams.hierarchy.search_loop import Searched, search_loop
from jaxagents.teams.styles import style_named
from jaxagents.teams.system_message import with_system_message
from jaxagents.types.tree import Task


@dataclass(frozen=True)
class Inquiry:
    candidates: Sequence[str]
    waves: Sequence[Sequence[Searched]]
    leader_well_formed: bool = True

    @property
    def reports(self) -> list[Searched]:
        return [report for wave in self.waves for report in wave]

    @property
    def searching_steps(self) -> int:
        """Steps in which any Searcher searched. A wave's Searchers take their steps together."""
        return sum(max(len(report.results) for report in wave) for wave in self.waves)

    def __str__(self) -> str:
        """Candidates are drawn alike, so the first is a fair draw, and gold has no say."""
        return self.candidates[0]


async def cascade_team(
    team: Team,
    task: Task,
    *,
    prompts: str = "full",
    searches: int = 4,
    hits: int = 3,
    candidates: int = 5,
    passage_tokens: int | None = None,
) -> Inquiry:
    """Stage 1: one Searcher gets the question itself, and the Answerer reads its report."""
    style = style_named(loop_prompts.STYLES, prompts)(passage_tokens)
    job = Job("searcher", task.question, "report")
    report = await search_loop(team, style, job, searches=searches, hits=hits)
    return Inquiry(await _answer(team, task, style, [report], candidates), [[report]])


async def leader_team(
    team: Team,
    task: Task,
    *,
    prompts: str = "full",
    steps: int = 12,
    waves: int = 4,
    width: int = 4,
    searches: int = 4,
    hits: int = 3,
    candidates: int = 5,
    passage_tokens: int | None = None,
) -> Inquiry:
    """Stage 2: a Leader sends waves of subtasks to parallel Searchers, then picks the evidence.

    Args:
        prompts: The style of the prompts: full, guided, quoted or terse.
        steps: The budget. The Leader's turns, and a wave's searches and reports, take one each.
        waves: How many waves the Leader may send.
        width: Searchers in a wave at most.
        searches: Searches by one Searcher at most.
        hits: Passages for each search.
        candidates: Answers to draw.
        passage_tokens: How much of each passage a role sees.
    """
    style = style_named(loop_prompts.STYLES, prompts)(passage_tokens)
    leader = style_named(leader_prompts.STYLES, prompts)(task.question, width)
    done: list[list[Searched]] = []
    left = steps - 2  # The Leader's last turn and the Answerer's are set aside.
    while True:
        order = await leader.order(team, may_send=len(done) < waves and left >= 3)
        if not order.subtasks:
            break
        search = partial(search_loop, team, style, searches=min(searches, left - 2), hits=hits)
        jobs = [Job("searcher", subtask, "report") for subtask in order.subtasks]
        done.append(await team.gather(*map(search, jobs)))
        left -= 2 + max(len(report.results) for report in done[-1])
        leader.hear(order, [report.text for report in done[-1]])
    reports = [report for wave in done for report in wave]
    evidence = [reports[index] for index in order.picked]
    return Inquiry(await _answer(team, task, style, evidence, candidates), done, order.well_formed)


async def _answer(
    team: Team, task: Task, style: loop_prompts.Tagged, reports: Sequence[Searched], count: int
) -> list[str]:
    evidence: list[Any] = [
        piece for report in reports for piece in style.evidence(report.text, report.results)
    ]
    prompt = style.answerer(task.question, evidence)
    team = with_system_message(team, task)
    replies = await team.ask("answerer", prompt, n=count, **style.answer_options())
    return [reply.text for reply in replies]
