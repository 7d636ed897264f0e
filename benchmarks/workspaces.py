"""Measures workspaces: the time of a command, the time of a fork, and the disk that they take.

python benchmarks/workspaces.py
"""

import argparse
import json
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxagents import Completion, Fork, Plan, Request, Task, Team
from jaxagents.assembly.models import find_model
from jaxagents.config.roles import Role
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.runner import Rollout, roll_out
from jaxagents.text.chat import Chat
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.tools import folders, shell

COMMAND = "date +%s%N | tee -a log"
CALL = (
    f"<tool_call>\n{json.dumps({'name': 'shell', 'arguments': {'command': COMMAND}})}\n</tool_call>"
)


class Instant:
    """Stands in for the model, and replies to every prompt at once with one command."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._ids = [*vocabulary.encode(CALL), vocabulary.stop_ids[0]]
        self.reset()

    def reset(self) -> None:
        self._waiting, self.counts = [], Counter()

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def advance(self) -> list[tuple[Request, Completion]]:
        batch, self._waiting = self._waiting, []
        zeros = [0.0] * len(self._ids)
        return [(request, Completion(self._ids, zeros, zeros)) for request in batch]


def time_calls(owner: type, name: str, seconds: list[float]) -> None:
    """Makes each call of a method add its time to `seconds`."""
    method = getattr(owner, name)

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        try:
            return method(*args, **kwargs)
        finally:
            seconds.append(time.perf_counter() - start)

    setattr(owner, name, timed)


def rollout_seconds(
    chat: Chat,
    source: str,
    tasks: int,
    turns: int,
    forks: tuple[Fork, ...] = (),
    prompt_tokens: int = 4096,
) -> float:
    """Returns the time that agents take for so many turns in a workspace."""

    async def team(team: Team, task: Task) -> None:
        tools = [team.workspace(source)]
        await team.agent("coder", task.question, tools=tools, turns=turns, context="drop")

    role = Role(max_prompt_tokens=prompt_tokens)
    config = RolloutConfig(team, lambda *_: 0, {"": chat}, default_role=role, max_calls=10_000)
    rollouts = [Rollout(Task("Log the time."), (n,), Plan(forks)) for n in range(tasks)]
    start = time.perf_counter()
    trees = roll_out(config, Instant(chat.vocabulary), rollouts)
    assert {episode.status for tree in trees for episode in tree.episodes} == {"done"}
    return time.perf_counter() - start


def peak_disk_bytes(work: Callable[[], Any]) -> int:
    """Returns the most disk that workspaces took while `work` ran."""
    done, sizes = threading.Event(), [0]

    def watch() -> None:
        while not done.wait(0.2):
            shelves = Path(tempfile.gettempdir()).glob("jaxagents-workspaces-*")
            sizes.append(sum(folders.disk_bytes(shelf, is_in_use=True) for shelf in shelves))

    threading.Thread(target=watch).start()
    try:
        work()
    finally:
        done.set()
    return max(sizes)


def main() -> None:
    """Prints the figures as one line of JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workspaces", type=int, default=64)
    parser.add_argument("--files", type=int, default=1000)
    parser.add_argument("--turns", type=int, default=30)
    args = parser.parse_args()
    chat = Chat(Vocabulary(find_model("HuggingFaceTB/SmolLM2-135M-Instruct")))
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as scratch:
        for number in range(args.files):
            (folder := Path(source, f"package{number % 50}")).mkdir(exist_ok=True)
            (folder / f"module{number}.py").write_text("x = 1\n" * 500)
        start = time.perf_counter()
        for _ in range(50):
            subprocess.run(["bash", "-c", COMMAND], cwd=scratch, stdout=subprocess.DEVNULL)
        bare = (time.perf_counter() - start) / 50

        rollout_seconds(chat, source, 1, 1)  # The first one loads the template.
        count, turns = args.workspaces, args.turns
        few, many = (rollout_seconds(chat, source, count, n) for n in (turns // 10, turns))
        commands = count * (turns - turns // 10)
        figures = {
            "bare_command_ms": 1000 * bare,
            "ms_a_command_of_all": 1000 * (many - few) / commands,
        }
        for name, limit in (("drop", 4096), ("whole_context", 1 << 20)):
            short, long = (
                rollout_seconds(chat, source, 1, n, (), limit) for n in (turns, 10 * turns)
            )
            figures[f"ten_times_the_turns/{name}"] = long / short
            figures[f"ms_a_command_alone/{name}"] = 1000 * (long - short) / (9 * turns)

        fork = (Fork(4, "coder", turn=2),)
        peak = peak_disk_bytes(lambda: rollout_seconds(chat, source, count // 4, 5, fork))
        figures["workspace_mb"] = folders.disk_bytes(Path(source)) / 1e6
        figures["peak_disk_mb"] = peak / 1e6
        snapshots, restores = [], []
        time_calls(shell.Shell, "snapshot", snapshots)
        time_calls(shell.Shell, "restore", restores)
        rollout_seconds(chat, source, 1, 5, fork)
        figures["snapshot_ms"] = 1000 * snapshots[0]
        figures["three_restores_ms"] = 1000 * max(restores)
    print(json.dumps({name: round(value, 1) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
