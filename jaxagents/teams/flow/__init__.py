"""AgentFlow's team: a planner, an executor and a verifier take turns around a memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from jaxagents.rollout.team import Team
from jaxagents.scorers.table import scores_answers
from jaxagents.teams.flow.prompts import CONTINUE, STOP, STYLES, Board, Record
from jaxagents.teams.judge import judged_reward
from jaxagents.teams.prompting import style_named, with_system_message
from jaxagents.types.errors import ActionError, UserError
from jaxagents.types.tree import Episode, Reward, Task


@dataclass(frozen=True)
class Solution:
    """Holds `flow_team`'s answer and the record of each turn. As text, it is the answer."""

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
    """Answers a question in turns, each of which uses one of the config's `tools`.

    The `analyst` first says what is needed. In each turn the `planner` picks a tool and a sub-goal,
    the `executor` writes the tool's arguments, and the `verifier` says whether to go on. At the end
    the `generator` answers. Every call has a fresh prompt. Only the memory carries over, and only
    code writes to it.

    Args:
        prompts: The style of the prompts: full, guided or terse.
        turns: How many turns it may take.
        result_tokens: How much of each tool's result the roles see. By default, all that fits.

    Example:
        jaxagents train agentflow:demo --workdir runs/flow --config.team_options.turns=4
    """
    if not team.tools:
        raise UserError("AgentFlow's team needs at least one tool. Set `tools`.")
    board = style_named(STYLES, prompts)(task.question, team.tools, result_tokens)
    board.analysis = await team.ask("analyst", board.analyst(), **board.analyst_options)
    for turn in range(1, turns + 1):
        board.memory.append(await _take_turn(team, board))
        # After the last turn a verdict would change nothing.
        if turn < turns:
            verdict = await team.ask("verifier", board.verifier(), choices=[CONTINUE, STOP])
            if verdict.text == STOP:
                break
    team = with_system_message(team, task)
    answer = await team.ask("generator", board.generator(), **board.generator_options)
    return Solution(answer.text, board.memory)


async def _take_turn(team: Team, board: Board) -> Record:
    """Plans and uses one tool. A bad plan, bad arguments or failing code use up the turn too."""
    plan = await board.plan(team)
    if not plan.goal or plan.tool not in team.tools:
        cause = "it names no known tool" if plan.goal else "it has no sub-goal"
        error_text = f"Error: the plan failed, as {cause}."
        return Record(plan.tool, plan.goal, result=error_text, planned=False)
    command = await board.execute(team, plan)
    try:
        result = await team.call(plan.tool, command)
    except ActionError as error:
        return Record(plan.tool, plan.goal, command, f"Error: {error}", worked=False)
    if isinstance(result, list | tuple):
        result = "\n".join(map(str, result)) or "Nothing was found."
    return Record(plan.tool, plan.goal, command, str(result))


@scores_answers
async def flow_reward(
    episode: Episode, task: Task, team: Team, *, metric: str = "judge", scorer: str | None = None
) -> Reward:
    """Scores `flow_team`'s answer by a judge or a rule. The options are those of `judged_reward`.

    It also logs the number of `turns`, and the share of turns with `valid_plans`, `tool_errors` and
    each tool. If `task.gold["tools"]` lists the tool that each turn needs, it logs `right_tools`.

    Example:
        jaxagents train agentflow:small --workdir runs/flow --config.reward_options.metric=em
    """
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
