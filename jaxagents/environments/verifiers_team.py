"""Runs a verifiers environment in a process of its own, whose agents reach us by the gateway."""

import asyncio
import itertools
import json
import os
import shutil
import subprocess
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxagents.environments.scoring import brings_tasks, reported_reward
from jaxagents.rollout.team import Team
from jaxagents.types.errors import ActionError, Outage, UserError, unknown
from jaxagents.types.tree import Episode, Reward, Task

_PROGRAM = Path(__file__).with_name("verifiers_worker.py")
_SHARES = {"test": range(1), "tune": range(1, 2), "train": range(2, 10)}
"""Maps each split to its tasks among every ten, by their index."""


class _Process:
    """Holds one running `verifiers_worker.py`, and matches its answers to their requests."""

    def __init__(self, python: str, settings: str) -> None:
        if not (program := shutil.which(python)):
            raise UserError(f"The Python for verifiers, {python!r}, was not found.")
        # Its harnesses need `uv`, and download it unless it is on the path.
        path = f"{Path(program).absolute().parent}{os.pathsep}{os.environ.get('PATH', '')}"
        self.process = subprocess.Popen(
            [program, "-P", _PROGRAM, settings],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PATH": path},
            text=True,
            bufsize=1,
        )
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._waiting: dict[int, Future] = {}
        threading.Thread(target=self._read_answers, daemon=True).start()

    def ask(self, method: str, **arguments: Any) -> Future:
        """Sends a request. To cancel the future cancels the work."""
        number, future = next(self._numbers), Future[Any]()
        self._waiting[number] = future
        future.add_done_callback(lambda _: future.cancelled() and self._send({"id": number}))
        if not self._send({"id": number, "method": method, "arguments": arguments}):
            self._settle(number, Outage("The process of verifiers has ended."))
        return future

    def _send(self, request: Mapping[str, Any]) -> bool:
        with self._lock, suppress(OSError):
            print(json.dumps(request), file=self.process.stdin, flush=True)
            return True
        return False

    def _read_answers(self) -> None:
        for answer in map(json.loads, self.process.stdout or ()):
            error = UserError(f"verifiers raised {answer['error']}") if "error" in answer else None
            self._settle(answer["id"], error or answer["result"])
        for number in list(self._waiting):
            self._settle(number, Outage("The process of verifiers has ended."))

    def _settle(self, number: int, outcome: Any) -> None:
        future = self._waiting.pop(number, None)
        if future and future.set_running_or_notify_cancel():
            settle = future.set_exception if isinstance(outcome, Exception) else future.set_result
            settle(outcome)


_processes: dict[tuple[str, str], _Process] = {}


def _process_of(env: Mapping[str, Any] | None, python: str) -> _Process:
    key = (python, json.dumps(env))
    if key not in _processes or _processes[key].process.poll() is not None:
        _processes[key] = _Process(*key)
    return _processes[key]


def _tasks(split: str, *, env: Mapping[str, Any], python: str, size: int) -> list[Task]:
    if split not in _SHARES:
        raise unknown("split of an environment", split, _SHARES)
    questions = _process_of(env, python).ask("questions", size=size).result()
    return [
        Task(question, id=str(index), info={"index": index})
        for index, question in enumerate(questions)
        if index % 10 in _SHARES[split]
    ]


@dataclass(frozen=True)
class Result:
    """Holds an episode's last reply, and the agents that the environment says not to train."""

    text: str
    untrainable: list[str]

    def __str__(self) -> str:
        return self.text


@brings_tasks(_tasks)
async def verifiers_team(
    team: Team,
    task: Task,
    *,
    env: Mapping[str, Any] | None = None,
    python: str = "python",
    size: int = 10_000,
) -> Result:
    """Runs one episode of a verifiers environment, and reports each agent's reward.

    Args:
        team: As for any team.
        task: Its `info` has the task's index in the taskset.
        env: The `env` block of a verifiers config.
        python: A Python that has verifiers.
        size: How many of the taskset's first tasks are used, in all splits together.
    """
    gateway = await team.gateway()
    arguments = {"index": task.info["index"], "size": size, **vars(gateway)}
    ended = await asyncio.wrap_future(_process_of(env, python).ask("episode", **arguments))
    if "outage" in ended:
        raise Outage(ended["outage"])
    if "mistake" in ended:
        raise ActionError(ended["mistake"])
    for role, reward in ended["rewards"].items():
        team.reward(reward / len(ended["rewards"]))
        if len(ended["rewards"]) > 1:
            team.reward(reward, role=role)
    return Result(ended["text"], ended["untrainable"])


def verifiers_reward(episode: Episode, task: Task) -> Reward:
    """Returns the environment's reward, and refuses to train an agent that it says not to."""
    for role in episode.result.untrainable:
        if any(call.trained for call in episode.calls_of(role)):
            raise UserError(
                f"The environment says that {role!r} is not to be trained. Set "
                f"roles.{role}.weights to frozen or endpoint."
            )
    return reported_reward(episode, task)
