"""verifiers 0.4, in an environment of its own, with its subprocess runtime."""

import asyncio
import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest

from jaxagents import UserError, environments
from jaxagents.config.roles import Role
from tests.environments.test_adapters import EXAMPLES, episodes_of, small
from tests.programs import python_of
from tests.quick import command, lines
from tests.scripted import roll

pytestmark = pytest.mark.slow
TASKSET = """
import verifiers.v1 as vf

class Asked(vf.Task):
    @vf.reward
    async def polite(self, trace) -> float:
        return float("please" in trace.last_reply)

class Shop(vf.Taskset[Asked, vf.TasksetConfig]):
    def load(self):
        return [Asked(vf.TaskData(prompt=f"Buy {n} eggs."), self.config.task) for n in range(10)]

__all__ = ["Shop"]
"""


def echo(port):
    taskset = {"id": "openenv", "base_url": f"http://127.0.0.1:{port}", "resets": [{}]}
    return {"taskset": taskset, "player": {"harness": {"id": "null"}, "max_turns": 2}}


def growing(prompt, rng):
    return "x" * 7 * prompt.count("echoed_message")


def test_the_reward_is_that_of_its_own_evaluation(play, chat, echo_port, tmp_path):
    python = python_of("verifiers")
    trees = play(environments.verifiers(echo(echo_port), python), growing, **{"branching.group": 2})
    ours = [episode.reward.outcome for _, episode in episodes_of(trees)]

    async def their_evaluation(team, task):
        gateway = await team.gateway()
        env = echo(echo_port)
        env["player"]["runtime"] = {"type": "subprocess"}
        client = {"base_url": gateway.base_url, "api_key_var": "OUR_API_KEY"}
        settings = {"env": env, "model": "player", "client": client, "push": False, "rich": None}
        (tmp_path / "eval.json").write_text(json.dumps(settings))
        programs = Path(python).parent
        variables = {"OUR_API_KEY": gateway.api_key, "PATH": f"{programs}:{os.environ['PATH']}"}
        words = [programs / "vf-eval", "@", "eval.json", "--no-push"]
        options = {"cwd": tmp_path, "env": os.environ | variables, "check": True}
        await asyncio.to_thread(subprocess.run, words, **options)

    roll(chat, their_evaluation, script=growing, default_role=Role(max_prompt_tokens=9999))
    (episode,) = lines(next(tmp_path.rglob("traces.jsonl")))
    theirs = episode["traces"][0]["rewards"]["openenv_reward"]["score"]
    assert ours == [theirs] * 2
    assert theirs > 1


def test_its_agents_are_roles_and_a_simulated_user_must_be_frozen(play, tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text(TASKSET)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    python = python_of("verifiers")
    env = {"id": "user-sim", "taskset": {"id": "shop"}, "user": {"max_turns": 1}}
    with pytest.raises(UserError, match=r"harness 'bash' of 'assistant' runs a model's code"):
        play(environments.verifiers(env, python), growing)
    recipe = environments.verifiers(env | {"assistant": {"harness": {"id": "null"}}}, python)

    replies = itertools.cycle(["Pay, please.", "Pay."])

    def script(prompt, rng):
        return "Eggs?" if "role-playing" in prompt else next(replies)

    with pytest.raises(UserError, match=r"roles\.user\.weights"):
        play(recipe, script, **{"branching.group": 1})
    episodes = [e for _, e in episodes_of(play(recipe, script, **{"roles.user.weights": "frozen"}))]
    for episode in episodes:
        assert [call.role for call in episode.calls] == ["user", "assistant"]
        assert episode.reward.outcome == ("please" in episode.calls[1].reply.text)
    assert {episode.reward.outcome for episode in episodes} == {0, 1}


def test_its_example_trains_from_the_command_line(checkpoint, echo_port, tmp_path):
    python_of("verifiers")
    train = command("train", f"{EXAMPLES}/echo_by_verifiers.py:{echo_port}", "--workdir", tmp_path)
    subprocess.run([*train, *small(checkpoint)], check=True, cwd=EXAMPLES.parents[1])
    (metrics,) = lines(tmp_path / "metrics.jsonl")
    assert (metrics["episodes"], metrics["excluded"]) == (4, 0)
    assert metrics["log_prob_gap/max"] < 1e-3 < metrics["grad_norm"]
