"""This program runs the episodes of one verifiers environment, in a Python that has verifiers.

Its argument is the environment's config. Each line of its input is a request, and it answers each
with a line that has the same `id`. It imports nothing of jaxagents, and ends when its input does.
"""

import asyncio
import itertools
import json
import os
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from statistics import fmean
from typing import Any

_NOT_THE_POLICYS = ("SandboxError", "InterceptionError", "TunnelError", "ToolsetError")


def load(settings: dict[str, Any]) -> Any:
    """Returns the environment, with each agent's model named after the agent.

    By default verifiers runs every agent in its maker's cloud. One that runs no code runs here.
    """
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.utils.loaders import load_environment, load_harness, resolve_env_config

    config = resolve_env_config(json.loads(json.dumps(settings)))
    for name, agent in agent_config_fields(config).items():
        given = settings.setdefault(name, {})
        if agent.client is None:  # One with a server of its own stays there.
            given["model"] = name
        if "runtime" not in given and agent.runtime.type == "prime":
            if load_harness(harness := config.agent_harnesses()[name]).EXECUTES_CODE:
                raise ValueError(
                    f"the harness {harness.id!r} of {name!r} runs a model's code. Say where, as in "
                    f'"{name}": {{"runtime": {{"type": "docker"}}}}, or give it the harness "null".'
                )
            given["runtime"] = {"type": "subprocess"}
    return load_environment(resolve_env_config(settings))


class Worker:
    """Answers the requests for one environment."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._env = settings, None
        self._tasks: list[Any] = []
        self._serving, self._episodes, self._lock = AsyncExitStack(), 0, asyncio.Lock()

    @property
    def env(self) -> Any:
        """Returns the environment, which is loaded when it is first needed."""
        self._env = self._env or load(self._settings)
        return self._env

    def _first_tasks(self, count: int) -> list[Any]:
        if len(self._tasks) < count:
            self._tasks = list(itertools.islice(self.env.taskset, count))
        return self._tasks[:count]

    async def questions(self, size: int) -> list[str]:
        """Returns the prompt of each of the first tasks, or else a name for it."""
        return [
            (task.data.prompt and task.data.prompt_text) or f"task {index}"
            for index, task in enumerate(self._first_tasks(size))
        ]

    async def episode(self, index: int, size: int, base_url: str, api_key: str) -> dict[str, Any]:
        """Runs one episode through a gateway, and returns each agent's reward."""
        from verifiers.v1.clients import EvalClientConfig, ModelContext

        # It takes a key only from a variable, and keeps those of this name from its harnesses.
        variable = f"JAXAGENTS_API_KEY_{id(asyncio.current_task())}_{os.urandom(4).hex()}"
        os.environ[variable] = api_key
        context = ModelContext("agent", EvalClientConfig(base_url=base_url, api_key_var=variable))
        try:
            async with self._served():
                task = (self._tasks or self._first_tasks(size))[index]
                episode = await self.env.run_episode(task, context)
        finally:
            del os.environ[variable]
        traces = episode.traces
        errors = [*episode.errors, *(error for trace in traces for error in trace.errors)]
        if not episode.ok:
            has_spoken = any(trace.num_turns for trace in traces)
            is_outage = not has_spoken or any(error.type in _NOT_THE_POLICYS for error in errors)
            cause = "; ".join(f"{error.type}: {error.message}" for error in errors[:1])
            return {"outage" if is_outage else "mistake": cause[:500] or "It did not finish."}
        scored = [trace for trace in traces if trace.agent.trainable]
        names = dict.fromkeys(trace.agent.name for trace in scored)
        return {
            "rewards": {n: fmean(t.reward for t in scored if t.agent.name == n) for n in names},
            "untrainable": sorted({trace.agent.name for trace in traces} - names.keys()),
            "text": scored[-1].last_reply if scored else "",
        }

    @asynccontextmanager
    async def _served(self) -> AsyncIterator[None]:
        """Keeps the environment's servers up while any episode runs.

        They keep a client for every key that they have seen, so they must not outlast a batch.
        """
        async with self._lock:
            if not self._episodes:
                await self._serving.enter_async_context(self.env.serving())
            self._episodes += 1
        try:
            yield
        finally:
            async with self._lock:
                self._episodes -= 1
                if not self._episodes:
                    await self._serving.aclose()


async def main(settings: str) -> None:
    """Answers requests until the input ends. One with no `method` cancels that of its `id`."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the environment prints is no answer.
    worker = Worker(json.loads(settings))
    running: dict[int, asyncio.Task] = {}

    async def answer(number: int, method: str, arguments: dict[str, Any]) -> None:
        try:
            line = {"result": await getattr(worker, method)(**arguments)}
        except Exception as error:
            line = {"error": f"{type(error).__name__}: {error}"}
        finally:
            del running[number]
        print(json.dumps({"id": number, **line}), file=answers, flush=True)

    while line := await asyncio.to_thread(sys.stdin.readline):
        request = json.loads(line)
        if "method" in request:
            work = answer(request["id"], request["method"], request["arguments"])
            running[request["id"]] = asyncio.create_task(work)
        elif request["id"] in running:
            running[request["id"]].cancel()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
