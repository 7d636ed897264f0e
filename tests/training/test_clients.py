"""Real clients with their default settings, against a real sampler or a scripted one."""

import asyncio
import inspect
import runpy
from contextlib import suppress
from pathlib import Path

import pytest

import jaxagents as ja
from jaxagents.config.roles import Role
from jaxagents.rollout.gateway import server
from tests.programs import python_of
from tests.scripted import roll, tool_call

FILE = str(Path(__file__).parents[2] / "examples/agents/clients.py")
IN_CI = ["openai_chat", "openai_responses", "anthropic", "agents_sdk", "pydantic_ai"]
APART = ["autogen", "smolagents_tool_calling", "smolagents_code", "dspy"]
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("langgraph", "litellm", *APART)]


def team_of(name):
    python = python_of("clients") if name in APART else None

    async def team(team, task):
        gateway = await team.gateway()
        if not python:
            client = runpy.run_path(FILE)[name]
            arguments = (gateway.base_url, gateway.api_key, task.question)
            if inspect.iscoroutinefunction(client):
                return await client(*arguments)
            return await asyncio.to_thread(client, *arguments)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        words = (python, "-P", FILE, name, gateway.base_url, task.question)
        child = await asyncio.create_subprocess_exec(*words, **pipes)
        printed, errors = await child.communicate(gateway.api_key.encode())
        return (errors if child.returncode else printed).decode().strip().splitlines()[-1]

    return team


@pytest.fixture(autouse=True)
def no_request_is_refused(monkeypatch):
    refused, refusal = [], server._refusal
    monkeypatch.setattr(server, "_refusal", lambda *why: refused.append(why[1]) or refusal(*why))
    yield
    assert refused == []


@pytest.mark.long
@pytest.mark.parametrize("name", [*IN_CI, *SLOW])
def test_a_client_trains_a_step(checkpoint, name):
    client = team_of(name)

    async def team(team, task):
        with suppress(Exception):  # A random model's replies are nonsense to most clients.
            await client(team, task)

    longest = 16_000 if name.startswith("smolagents") else 1900
    config = {
        "model.name": checkpoint,
        "team": team,
        "reward": lambda episode, task: sum(episode.calls[0].reply.ids),
        "data.train": [ja.Task("How much rice is left?")],
        "role": {"max_prompt_tokens": longest, "max_tokens": 80},
        "sampler": {"decode_rows": [8], "prefill_tokens": [256], "pool_tokens": 4 * longest},
        "learner.pack_tokens": [2048],
        **{"rollout.tasks": 1, "branching.group": 3, "loss.kl": 0, "mesh.fsdp": 1},
    }
    metrics = ja.Trainer.from_recipe(config).take_step().metrics
    assert (metrics["failed"], metrics["excluded"], metrics["updates"]) == (0, 0, 1)
    assert metrics["log_prob_gap/max"] < 1e-3 < metrics["grad_norm"]


@pytest.mark.parametrize(
    "name", [*(pytest.param(name, marks=pytest.mark.long) for name in IN_CI), *SLOW]
)
def test_a_client_finishes_its_tool_loop_with_a_capable_model(chat, name):
    def script(prompt, rng):
        if name == "smolagents_code":
            return "<code>final_answer(stock_of('rice'))</code>"
        if name == "dspy":
            return '{"answer": "4 left"}'
        if "stock_of" in prompt and "4 left" not in prompt:
            return tool_call("stock_of", item="rice")
        return tool_call("final_answer", answer="4 left") if "final_answer" in prompt else "4 left"

    role = Role(max_prompt_tokens=20_000, max_tokens=200)
    (tree,), _ = roll(chat, team_of(name), script=script, default_role=role)
    assert (tree.episodes[0].result, tree.episodes[0].error) == ("4 left", "")
    assert all(call.parents == (tree.calls[0],) for call in tree.calls[1:])
