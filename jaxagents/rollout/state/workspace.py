"""Defines `Workspace`, an episode's folder and shell."""

from dataclasses import asdict
from functools import partial
from numbers import Real
from os import PathLike
from pathlib import Path

from jaxagents.rollout.scope import CURRENT, EpisodeState, Scope
from jaxagents.rollout.state.environment import Stepper
from jaxagents.rollout.state.versions import Step
from jaxagents.tools.sandbox import require_isolation
from jaxagents.tools.shell import CommandResult, Files, Shell, ShellLimits, check_files
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Task


class Workspace:
    """A Workspace is a folder with an isolated shell, which lasts for one episode and its reward.

    `Team.workspace` makes one, and the reward finds it in `episode.workspaces`. Each branch of a
    fork has its own copy.

    Attributes:
        scope: The scope that opened it, as in `Call.scope`.
    """

    def __init__(
        self,
        state: EpisodeState,
        task: Task,
        files: str | PathLike | Files,
        root: str | PathLike | None,
        limits: ShellLimits,
    ) -> None:
        for name, value in asdict(limits).items():
            if not (isinstance(value, Real if name == "seconds" else int) and value > 0):  # type: ignore[operator]
                raise UserError(f"A workspace's {name} must be above zero, not {value!r}.")
        if not require_isolation() and root:
            raise UserError("A workspace with a root file system needs bubblewrap.")
        root_folder = _folder(root) if root else None
        if root_folder and not _has_a_shell(root_folder):
            raise UserError(f"The root file system {root} has no /bin/sh.")
        start: Path | Files = _folder(files) if isinstance(files, str | PathLike) else dict(files)
        if not isinstance(start, Path):
            check_files(start)
        self.scope = CURRENT.get(Scope()).prefix
        factory = partial(Shell, start, root_folder, limits)
        timeout = limits.seconds + state.config.tool_timeout
        self.stepper = Stepper(state, factory, task, timeout, has_secrets=False)
        state.workspace_closers.append(self.stepper.leave)

    async def run(self, command: str, *, hidden: Files | None = None) -> CommandResult:
        """Runs a shell command in the folder, and returns its `output` and its `status`.

        Files last from one command to the next. Processes, variables and `cd` do not. Blocking
        code, in any thread, can call `asyncio.run(shell.run(command))`.

        Args:
            command: What bash runs.
            hidden: Files by their paths, which this command alone finds read-only under `/hidden`.

        Example:
            async def passes_the_tests(episode, task):
                tests = {"check.py": task.gold["tests"]}
                result = await episode.workspaces[0].run("python /hidden/check.py", hidden=tests)
                return result.status == 0
        """
        check_files(hidden or {})
        options = {"hidden": dict(hidden)} if hidden else {}
        return await self.stepper.step(
            Step("run", (str(command),), options, may_print_the_time=True)
        )

    def __deepcopy__(self, memo: dict) -> "Workspace":
        return self

    def __repr__(self) -> str:
        return "Workspace()"


def _folder(name: str | PathLike) -> Path:
    if not (name and (folder := Path(name).expanduser()).is_dir()):
        raise UserError(f"A workspace needs the folder {str(name)!r}, which does not exist.")
    return folder.resolve()


def _has_a_shell(root: Path) -> bool:
    """Says whether a root file system has `sh`. A link counts, as it leads elsewhere out here."""
    shells = (root / "bin/sh", root / "usr/bin/sh")
    return any(shell.is_symlink() or shell.exists() for shell in shells)
