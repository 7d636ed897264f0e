"""AgentFlow's team: a planner, an executor and a verifier take turns around a memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from jaxagents.rollout.team import Team
from jaxagents.scorers.table import scores_answers
from jaxagents.teams.flow.prompts import CONTINUE, STOP, STYLES, Record, Written
from jaxagents.teams.judge import judged_reward
from jaxagents.teams.styles import style_named
from jaxagents.teams.system_message import with_system_message
from jaxagents.types.errors import ActionError, UserError
from jaxagents.types.tree import Episode, Reward, Task


@dataclass(frozen=True)
class Solution:
    answer: str
    memory: Sequence[Record]

    def __str__(self) -> str:
        return self.answer


async def flow_team(
    team: Team,
    task: Task,
    *,
    prompts: str = "full",
    turns: int = 3,
    result_tokens: int | None = None,
) -> Solution:
    """Every call has a fresh prompt. Only the memory carries over, and only code writes to it.

    Args:
        prompts: The style of the prompts: full, guided or terse.
        turns: How many tools it may use.
        result_tokens: How much of each turn's result the roles see.
    """
    if not team.tools:
        raise UserError("AgentFlow's team needs at least one tool. Set `tools`.")
    board = style_named(STYLES, prompts)(task.question, team.tools, result_tokens)
    board.analysis = await board.analyse(team)
    for turn in range(1, turns + 1):
        board.memory.append(await _take_turn(team, board))
        # After the last turn a verdict would change nothing.
        if turn < turns:
            verdict = await team.ask("verifier", board.verifier(), choices=[CONTINUE, STOP])
            if verdict.text == STOP:
                break
    answer = await board.generate(with_system_message(team, task))
    return Solution(answer.text, board.memory)


async def _take_turn(team: Team, board: Written) -> Record:
    """A bad plan, bad arguments or failing code use up the turn, and are remembered."""
    plan = await board.plan(team)
    record = Record(plan.tool, plan.goal)
    if not plan.goal or plan.tool not in team.tools:
        cause = "it names no known tool" if plan.goal else "it has no sub-goal"
        return replace(record, result=f"Error: the plan failed, as {cause}.", planned=False)
    record = replace(record, command=await board.execute(team, plan))
    try:
        return replace(record, result=_as_text(await team.call(plan.tool, record.command)))
    except ActionError as error:
        return replace(record, result=f"Error: {error}", worked=False)


def _as_text(result: Any) -> str:
    if isinstance(result, list | tuple):
        return "\n".join(map(str, result)) or "Nothing was found."
    return str(result)


@scores_answers
async def flow_reward(
    episode: Episode, task: Task, team: Team, *, metric: str = "judge", scorer: str | None = None
) -> Reward:
    """The answer's score, by the judge or by a rule. The other parts are only logged."""
    reward = await judged_reward(episode, task, team, metric=metric, scorer=scorer)
    memory = episode.result.memory
    parts = {**reward.parts, "turns": len(memory)}
    if memory:
        parts["valid_plans"] = fmean(record.planned for record in memory)
        parts["tool_errors"] = fmean(not record.worked for record in memory)
        for name in team.tools:
            parts[f"tool/{name}"] = fmean(record.tool == name for record in memory)
        if needed := task.gold.get("tools"):
            right = sum(record.tool == name for record, name in zip(memory, needed, strict=False))
            parts["right_tools"] = right / len(memory)
    return replace(reward, parts=parts)
