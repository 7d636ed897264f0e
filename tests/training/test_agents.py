"""Schemas, other people's agents and serving, with a real sampler."""

import asyncio
import json
import os
import subprocess
from pathlib import Path
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

import jaxagents as ja
from jaxagents.cli import main
from jaxagents.distributed.wire import from_wire, to_wire
from tests.quick import command, lines
from tests.rollout.gateway.test_gateway import say

EXAMPLES = Path(__file__).parents[2] / "examples/agents"
SMALL = {
    "sampler": {"decode_rows": [8], "prefill_tokens": [256], "pool_tokens": 4096},
    "learner.pack_tokens": [1024],
    "role": {"max_prompt_tokens": 900, "max_tokens": 100},
    **{"steps": 1, "rollout.tasks": 2, "branching.group": 3, "mesh.fsdp": 1, "data.eval": ""},
}


class Verdict(pydantic.BaseModel):
    mood: Literal["calm", "cross"]
    why: str = pydantic.Field(max_length=4)


@pytest.mark.parametrize("mesh", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.long
def test_sampler_trainer_and_reference_agree_under_a_schema(checkpoint, mesh):
    async def team(team, task):
        return await team.gather(
            team.ask("strict", task.question, schema=Verdict, temperature=0.7),
            team.ask("free", task.question, max_tokens=20),
        )

    config = SMALL | {"team": team, "reward": lambda *_: 0, "data.train": [ja.Task("How?")]}
    trainer = ja.Trainer.from_recipe(config, {"model.name": checkpoint, "mesh.fsdp": mesh})
    batch = trainer.annotate(trees := trainer.roll_out())
    strict = [call for call in batch.calls if call.role == "strict"]
    assert len({Verdict.model_validate_json(call.reply.text).why for call in strict}) > 2
    assert all(call.temperature == 0.7 and call.log_probs[0] == 0 for call in strict)
    assert {type(one) for call in strict for one in call.allowed} == {tuple, bytes}
    sent = from_wire(json.loads(json.dumps(to_wire(trees[0]))), None)
    assert [call.allowed for call in sent.calls] == [call.allowed for call in trees[0].calls]
    metrics = trainer.update(batch, dict.fromkeys(batch.calls, 1.0))
    assert metrics["log_prob_gap/max"] < 1e-3
    assert metrics["roles/strict/kl"] < 1e-8 < metrics["grad_norm"]


def test_a_schema_that_cannot_be_followed_is_refused(checkpoint):
    async def team(team, task):
        return await team.ask("strict", "x", schema={"type": "text"})

    config = SMALL | {"team": team, "reward": lambda *_: 0, "data.train": [ja.Task("How?")]}
    with pytest.raises(ja.UserError, match="schema cannot constrain"):
        ja.Trainer.from_recipe(config, {"model.name": checkpoint}).roll_out()


@pytest.mark.parametrize(
    ("example", "roles", "fork"),
    [
        ("tool_loop", {"assistant"}, []),
        ("handoff", {"triage", "billing", "repairs"}, []),
        ("graph", {"fan", "sceptic", "chair"}, ["chair"]),
    ],
)
@pytest.mark.long
def test_agents_of_other_libraries_train(checkpoint, tmp_path, example, roles, fork):
    def by_chance(episode, task):
        return sum(episode.calls[-1].reply.ids) % 9

    settings = SMALL | {"model.name": checkpoint, "reward": by_chance, "branching.roles": fork}
    ja.train(str(EXAMPLES / f"{example}.py"), tmp_path, settings)
    (metrics,) = lines(tmp_path / "metrics.jsonl")
    assert (metrics["failed"], metrics["excluded"], metrics["updates"]) == (0, 0, 1)
    assert metrics["log_prob_gap/max"] < 1e-3 < metrics["grad_norm"]
    trees = lines(tmp_path / "episodes/000001.jsonl")
    calls = [call for tree in trees for call in tree["calls"]]
    assert {call["role"] for call in calls} == roles
    assert len(calls) == (10 if fork else 12)
    assert all(any(c["advantage"] for c in calls if c["role"] == role) for role in fork or roles)
    assert all(f'"{role}"' in (tmp_path / "report.html").read_text() for role in roles)


@pytest.mark.long
def test_serve_answers_32_callers_though_one_hangs_up(finished_run):
    question = lines(finished_run / "evals/000000.jsonl")[0]["question"]
    expected = str(ja.load(finished_run, {"mesh.fsdp": 1}).ask(question))

    async def callers(base_url):
        async with openai.AsyncOpenAI(base_url=base_url, api_key="k", max_retries=0) as client:
            asks = [say(client.with_options(timeout=0.05), "team", question)]
            asks += [say(client, ("team", "answerer")[n % 2], question) for n in range(31)]
            asks += [say(client, "nobody", "x"), say(client, "team", "x", temperature=0.5)]
            asks.append(say(client.with_options(api_key="other"), "team", question))
            return await asyncio.gather(*asks, return_exceptions=True)

    def in_other_dialects(base_url):
        asked = {"model": "team", "messages": [{"role": "user", "content": question}]}
        with anthropic.Anthropic(base_url=base_url.removesuffix("/v1"), api_key="k") as client:
            yield client.messages.create(max_tokens=64, **asked).content[0].text
        with openai.OpenAI(base_url=base_url, api_key="k") as client:
            yield client.responses.create(model="team", input=question).output_text

    words = command("serve", finished_run, "--port=0", "--config.mesh.fsdp=1")
    env = os.environ | {"JAXAGENTS_API_KEY": "k"}
    with subprocess.Popen(words, stdout=subprocess.PIPE, env=env) as server:
        try:
            ready = json.loads(server.stdout.readline())
            gone, *answers, unknown, unusable, stranger = asyncio.run(callers(ready["base_url"]))
            assert list(in_other_dialects(ready["base_url"])) == [expected] * 2
        finally:
            server.terminate()
    assert ready["base_url"].startswith("http://127.0.0.1:")
    assert ready["models"] == ["team", "answerer", "reranker", "rewriter"]
    assert isinstance(gone, openai.APITimeoutError)
    assert set(answers[::2]) == {expected}
    assert all(isinstance(text, str) for text in answers)
    assert [error.status_code for error in (unknown, unusable, stranger)] == [404, 400, 401]


def test_serving_beyond_loopback_demands_a_key(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("JAXAGENTS_API_KEY", raising=False)
    assert main(["serve", str(tmp_path), "--host", "0.0.0.0"]) == 1
    assert "set JAXAGENTS_API_KEY" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "head"), [("q.txt", ""), ("q.csv", "question\r\n")])
def test_ask_prints_a_line_for_each_question_of_a_file(finished_run, tmp_path, capsys, name, head):
    questions = [item["question"] for item in lines(finished_run / "evals/000000.jsonl")[:3]]
    (tmp_path / name).write_text(head + "\r\n".join(questions) + "\r\n\r\n", encoding="utf-8-sig")
    assert (
        main(["ask", str(finished_run), "--file", str(tmp_path / name), "--config.mesh.fsdp=1"])
        == 0
    )
    printed = list(map(json.loads, capsys.readouterr().out.splitlines()))
    episodes = ja.load(finished_run, {"mesh.fsdp": 1}).run(questions)
    assert [line["answer"] for line in printed] == [str(episode.result) for episode in episodes]
    assert len({line["id"] for line in printed}) == 3
