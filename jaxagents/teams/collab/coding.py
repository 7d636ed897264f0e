"""Roles write parts of one program, integrate, lint, test and repair it. Hidden tests score it."""

import json
import subprocess
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean

from ruff import find_ruff_bin

from jaxagents.rollout.team import Team
from jaxagents.teams.collab.prompts import STYLES
from jaxagents.teams.collab.rounds import Work, cast_of, collaborate, joint_reward, turn_order
from jaxagents.teams.collab.workspace import Action, Workspace
from jaxagents.teams.prompting import style_named, with_system_message
from jaxagents.tools.sandbox import Limits, require_isolation, run_tests
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Episode, Reward, Task

CHECKS = ("lint", "test", "probe")
_run_tests_once = lru_cache(4096)(run_tests)  # A task's episodes often end in the same program.


def coding_workspace(task: Task, coders: int, terse: bool = False) -> Workspace:
    """Returns an empty workspace with a part for each coder: any helpers, and then `main`."""
    parts = [*(f"helper{number}" for number in range(1, coders)), "main"]
    visible_tests = "".join(f"\n{test}" for test in task.info.get("tests", ()))
    sharing = (
        "Write one Python program together. Its last part is the function that is asked for, "
        "which may call the helpers before it.\n\n"
    )
    brief = f"{sharing if coders > 1 else ''}{task.question}{visible_tests}"
    purposes = {part: f"a helper function named `{part}`" for part in parts}
    purposes["main"] = "the function that the task asks for, under the name that it has there"
    return Workspace(task.question if terse else brief, parts, purposes)


async def coding_team(
    team: Team,
    task: Task,
    *,
    prompts: str = "full",
    coders: int = 2,
    schedule: str = "parallel",
    rounds: int = 8,
    tokens: int = 2048,
    message_tokens: int = 64,
    scribe: str = "",
    seconds: float = 10.0,
) -> Work:
    """Writes one program with the roles `planner`, `coder1`, `coder2` and so on, and `tester`.

    The tester can run only the tests in `task.info["tests"]`, and those that it writes itself.

    Args:
        prompts: The style of the prompts: full, guided or terse.
        coders: How many coders there are, and how many parts the program has.
        schedule: Who acts in a round: all roles at once (parallel), the roles in turn (sequential),
            or one role `agent` with every action (solo). Each has the same number of turns.
        rounds: How many turns each role gets at most.
        tokens: The work ends after the round in which the team has generated this many.
        message_tokens: The limit for any text but a draft or a repair, such as a plan or a review.
        scribe: A role that writes every text for the others. Freeze it to train only their choices.
        seconds: How long one run of the tests may take.

    Example:
        jaxagents train collab_coding:demo --workdir runs/code --config.team_options.schedule=solo
    """
    require_isolation()
    workspace = coding_workspace(task, coders, terse=prompts == "terse")

    def program() -> str:
        return "\n\n".join(workspace.product.values())

    async def tools(action: Action, text: str) -> str:
        if action.verb == "lint":
            return await team.use(lint, _preamble(task) + program())
        if action.verb == "test":
            tests = (*task.info.get("tests", ()), *workspace.probes) or ("pass",)
            causes = await team.use(failures, program(), tests, task, seconds)
            verdicts = zip(tests, causes, strict=True)
            return "\n".join(f"{test}: {cause}" for test, cause in verdicts if cause)
        return ""

    order = turn_order(cast_of("coder", coders, "tester", CHECKS), schedule, rounds)
    style = style_named(STYLES, prompts)(message_tokens, is_code=True, scribe=scribe)
    await collaborate(with_system_message(team, task), workspace, order, style, tools, tokens)
    return Work(program(), workspace, tokens)


def coding_reward(
    episode: Episode,
    task: Task,
    *,
    speed_weight: float = 0.1,
    talk_weight: float = 0.1,
    rule_weight: float = 0.02,
    seconds: float = 10.0,
) -> Reward:
    """Scores `coding_team`. Quality is the share of the tests in `task.gold["tests"]` that pass.

    Args:
        speed_weight: The share of the quality that the longest critical path costs.
        talk_weight: The share of the quality that the most coordination costs.
        rule_weight: What each invalid action costs. docs/methods.md has the whole formula.
        seconds: How long the tests may take in all.

    Example:
        jaxagents train collab_coding:demo --workdir runs/code --config.reward_options.talk_weight=0
    """
    if not task.gold.get("tests"):
        raise UserError("A coding task needs hidden tests, as MBPP and HumanEval have.")
    code = str(episode.result)
    causes = failures(code, task.gold["tests"], task, seconds) if code else ["There is no code."]
    measures = {"quality": fmean(not cause for cause in causes), "all_passed": not any(causes)}
    return joint_reward(episode, measures, speed_weight, talk_weight, rule_weight)


@lru_cache(4096)
def lint(code: str) -> str:
    """Returns a line for each syntax error and undefined name. ruff only reads the code."""
    options = ["--isolated", "--no-cache", "--select", "F82,F7", "--output-format", "json"]
    command = [find_ruff_bin(), "check", *options, "-"]
    ruff = subprocess.run(command, input=code.encode(errors="replace"), capture_output=True)
    if ruff.returncode < 0:  # Its stack overflowed.
        return "The code is nested too deeply to be checked."
    return "\n".join(dict.fromkeys(fault["message"] for fault in json.loads(ruff.stdout)[:5]))


def failures(code: str, tests: Sequence[str], task: Task, seconds: float) -> Sequence[str]:
    """Runs tests on a program in the sandbox, and returns why each failed, or "" if it passed."""
    preamble = _preamble(task)
    entries = (task.info["entry_point"],) if preamble else ()
    context = {"setup": task.info.get("setup", ""), "helpers": preamble, "entries": entries}
    return _run_tests_once(preamble + code, tuple(tests), Limits(seconds), **context)


def _preamble(task: Task) -> str:
    """Returns the code that goes before the team's, which only a HumanEval task has.

    Its question is code: imports, helpers, and the function with only its docstring.
    """
    return f"{task.question}\n" if task.info.get("entry_point") else ""
