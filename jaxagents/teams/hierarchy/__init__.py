"""MultiAgent-OPD's teams: a Searcher and Answerer cascade, and the same under a Leader."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxagents.rollout.team import Team
from jaxagents.teams.hierarchy.leader import LEADERS
from jaxagents.teams.hierarchy.searcher import STYLES, Job, Searched, Tagged, search_loop
from jaxagents.teams.prompting import style_named, with_system_message
from jaxagents.types.tree import Task


@dataclass(frozen=True)
class Inquiry:
    """Holds the Answerer's candidates and the Searchers' reports. As text, it is one answer."""

    candidates: Sequence[str]
    waves: Sequence[Sequence[Searched]]
    """A wave holds the reports of Searchers that worked in parallel."""
    leader_well_formed: bool = True

    @property
    def reports(self) -> list[Searched]:
        """Returns the reports of all waves, in order."""
        return [report for wave in self.waves for report in wave]

    @property
    def searching_steps(self) -> int:
        """Counts the steps in which any Searcher searched. A wave's Searchers step together."""
        return sum(max(len(report.results) for report in wave) for wave in self.waves)

    def __str__(self) -> str:
        """Returns the first candidate. All are drawn alike, and gold must not pick among them."""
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
    """Runs stage 1's team: one `searcher` gets the question, and the `answerer` reads its report.

    Args:
        prompts: The style of the prompts: full, guided, quoted or terse.
        searches: How many searches the Searcher may make.
        hits: How many passages each search gives.
        candidates: How many answers the Answerer draws.
        passage_tokens: How much of each passage a role sees. By default, all that fits.

    Example:
        jaxagents train cmas:demo --workdir runs/cmas --config.team_options.candidates=3
    """
    style = style_named(STYLES, prompts)(passage_tokens)
    report = await search_loop(team, style, Job("searcher", task.question), searches, hits)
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
    """Runs stage 2's team, in which a `leader` sends waves of subtasks to parallel Searchers.

    The Leader then picks the reports that the `answerer` reads. Every Searcher is the role
    `searcher`, and sees only its own subtask.

    Args:
        prompts: The style of the prompts: full, guided, quoted or terse.
        steps: The episode's budget. Each turn of the Leader takes one step, as does the Answerer's.
            A wave takes one for each search of its busiest Searcher, and one for the reports.
        waves: How many waves the Leader may send.
        width: How many Searchers a wave may have.
        searches: How many searches each Searcher may make.
        hits: How many passages each search gives.
        candidates: How many answers the Answerer draws.
        passage_tokens: How much of each passage a role sees. By default, all that fits.

    Example:
        jaxagents train opd:demo --workdir runs/opd --config.team_options.width=1
    """
    style = style_named(STYLES, prompts)(passage_tokens)
    leader = style_named(LEADERS, prompts)(task.question, width)
    sent: list[list[Searched]] = []
    steps_left = steps - 2  # The Leader's last turn and the Answerer's are set aside.
    while True:
        # Besides its searches, a wave takes two steps: the Leader's turn and the reports.
        limit = min(searches, steps_left - 2)
        order = await leader.decide(team, may_send=len(sent) < waves and steps_left > 2)
        if not order.subtasks:
            break
        jobs = [Job("searcher", subtask) for subtask in order.subtasks]
        wave = await team.gather(*(search_loop(team, style, job, limit, hits) for job in jobs))
        sent.append(wave)
        steps_left -= 2 + max(len(report.results) for report in wave)
        leader.add_reports(order, [report.text for report in wave])
    reports = [report for wave in sent for report in wave]
    picked = [reports[index] for index in order.picked]
    return Inquiry(await _answer(team, task, style, picked, candidates), sent, order.well_formed)


async def _answer(
    team: Team, task: Task, style: Tagged, reports: Sequence[Searched], count: int
) -> list[str]:
    """Returns `count` answers that the Answerer draws from these reports."""
    evidence = [piece for report in reports for piece in style.evidence(report)]
    prompt = style.answerer(task.question, evidence)
    team = with_system_message(team, task)
    replies = await team.ask("answerer", prompt, n=count, **style.answer_options)
    return [reply.text for reply in replies]
