"""Roles write parts of one program, integrate, lint, test and repair it. Hidden tests score it."""

import json
import subprocess
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean

from ruff import find_ruff_bin

from jaxagents.rollout.team import Team
from jaxagents.teams.collab.prompts import STYLES
from jaxagents.teams.collab.reward import joint_reward
from jaxagents.teams.collab.rounds import Work, cast_of, collaborate, turn_order
from jaxagents.teams.collab.workspace import Action, Workspace
from jaxagents.teams.styles import style_named
from jaxagents.teams.system_message import with_system_message
from jaxagents.tools.code_tests import run_tests
from jaxagents.tools.sandbox import Limits, require_isolation
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Episode, Reward, Task

CHECKS = ("lint", "test", "probe")


def coding_workspace(task: Task, coders: int, terse: bool = False) -> Workspace:
    parts = [*(f"helper{number}" for number in range(1, coders)), "main"]
    shown = "".join(f"\n{test}" for test in task.info.get("tests", ()))
    sharing = (
        "Write one Python program together. `main` is the function that is asked for, and it may "
        "call the other parts.\n\n"
    )
    brief = f"{sharing if coders > 1 else ''}{task.question}{shown}"
    return Workspace(task.question if terse else brief, parts)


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
    seconds: float = 10.0,
) -> Work:
    """A planner, some coders and a tester. They can run only the visible tests and their own."""
    require_isolation()
    workspace = coding_workspace(task, coders, terse=prompts == "terse")

    def program() -> str:
        return "\n\n".join(content.text for content in workspace.product.values())

    async def tools(action: Action, text: str) -> str:
        if action.verb == "lint":
            return await team.use(lint, _preamble(task) + program())
        if action.verb == "test":
            tests = (*task.info.get("tests", ()), *workspace.probes) or ("pass",)
            causes = await team.use(failures, program(), tests, task, seconds)
            return "\n".join(
                f"{test}: {why}" for test, why in zip(tests, causes, strict=True) if why
            )
        return ""

    order = turn_order(cast_of("coder", coders, "tester", CHECKS), schedule, rounds)
    style = style_named(STYLES, prompts)(True, message_tokens)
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
    """Quality is the share of hidden tests that pass."""
    if not task.gold.get("tests"):
        raise UserError("A coding task needs hidden tests, as MBPP and HumanEval have.")
    code = str(episode.result)
    passed = (
        [not why for why in failures(code, task.gold["tests"], task, seconds)] if code else [False]
    )
    parts = {"all_passed": all(passed)}
    return joint_reward(episode, fmean(passed), parts, speed_weight, talk_weight, rule_weight)


@lru_cache(4096)
def lint(code: str) -> str:
    """Syntax errors and undefined names, a line each. ruff only reads the code."""
    options = ["--isolated", "--no-cache", "--select", "F82,F7", "--output-format", "json"]
    done = subprocess.run(
        [find_ruff_bin(), "check", *options, "-"],
        input=code.encode(errors="replace"),
        capture_output=True,
        check=False,
    )
    if done.returncode < 0:  # Its stack overflowed.
        return "The code is nested too deeply to be checked."
    return "\n".join(dict.fromkeys(found["message"] for found in json.loads(done.stdout)[:5]))


def failures(code: str, tests: Sequence[str], task: Task, seconds: float) -> Sequence[str]:
    """Why each test fails; empty text for one that passes."""
    name = task.info.get("entry_point")
    return _failures(code, tuple(tests), _preamble(task), task.info.get("setup", ""), name, seconds)


@lru_cache(4096)  # A task's episodes often end in the same program.
def _failures(
    code: str, tests: tuple[str, ...], preamble: str, setup: str, name: str | None, seconds: float
) -> Sequence[str]:
    entries = [name] if name else []
    return run_tests(
        preamble + code, tests, Limits(seconds), setup=setup, helpers=preamble, entries=entries
    )


def _preamble(task: Task) -> str:
    """A HumanEval question is code: imports, helpers, and the function with only its docstring."""
    return f"{task.question}\n" if task.info.get("entry_point") else ""
