"""Trains mini-swe-agent: jaxagents train examples/agents/mini_swe.py --workdir runs/swe"""

import asyncio
import os

import jaxagents as ja

os.environ.update(MSWEA_SILENT_STARTUP="1", LITELLM_LOCAL_MODEL_COST_MAP="True")
from minisweagent import config, models
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.local import LocalEnvironment


async def team(team, task):
    gateway, shell = await team.gateway(), team.workspace({"calc.py": "def f(x):\n    return x\n"})

    class InWorkspace(LocalEnvironment):
        def execute(self, action, **_):
            ran = asyncio.run(shell.run(action["command"]))
            output = {"output": ran.output, "returncode": ran.status, "exception_info": ""}
            self._check_finished(output)
            return output

    settings = config.get_config_from_spec("mini")
    server = {"model_kwargs": vars(gateway), "cost_tracking": "ignore_errors"}
    model = models.get_model("openai/coder", settings["model"] | server)
    agent = DefaultAgent(model, InWorkspace(), **settings["agent"] | {"step_limit": 8})
    return (await asyncio.to_thread(agent.run, task.question))["exit_status"]


async def reward(episode, task):
    shell, tests = episode.workspaces[0], {"t.py": "from calc import f; print(f(5))"}
    return (await shell.run("python < /hidden/t.py", hidden=tests)).output.strip() in task.answers


def get_config():
    tasks = [ja.Task(f"Make f in calc.py add {n} to x.", 5 + n) for n in range(1, 99)]
    return {"team": team, "reward": reward, "data.train": tasks, "role.max_prompt_tokens": 4096}
