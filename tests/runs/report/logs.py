"""Made-up run folders, which take no training."""

import json

from jaxagents.config.overrides import with_defaults
from jaxagents.runs.migration import FORMAT
from jaxagents.support.files import write_lines, write_text


def write_run(folder, steps, evals=(), config=None, **metrics):
    """Each metric is a function of the step. The run has finished, unless `config` says not."""
    config = {"steps": steps} | (config or {})
    stored = {"format": FORMAT, "id": None, "inputs": {}, "config": with_defaults(config)}
    write_text(folder / "config.json", json.dumps(stored))
    write_lines(folder / "evals.jsonl", evals)
    metrics = {"step": int, "reward": lambda n: n / 1000, "tokens": lambda n: 5} | metrics
    lines = ({name: at(n) for name, at in metrics.items()} for n in range(1, steps + 1))
    write_lines(folder / "metrics.jsonl", lines)
    return folder


def score(step, value, **more):
    """A line of `evals.jsonl`. One with a `way` also has another metric than those without."""
    line = {"dataset": "d", "metric": more.get("way", "em"), "tasks": 192, "n": 192, "samples": 1}
    return line | {"step": step, "score": value, "score_se": 0.1} | more


def call(role, depth, **more):
    prompt = {"base": None, "keep": 0, "add": "a prompt"}
    said = {"reply": "a reply", "thinking": "", "cut": False, "tokens": [], "log_probs": []}
    credit = {"reward": None, "group": None, "advantage": None}
    return {"role": role, "weights": "policy", "place": [depth], "prompt": prompt} | (
        said | credit | more
    )


def episode(calls, outcome, status="done", result="an answer"):
    error = "" if status == "done" else "ActionError: no move"
    ending = {"result": result, "status": status, "error": error, "outcome": outcome, "parts": {}}
    return {"calls": calls, "tools": [], "local": [{} for _ in calls]} | ending


def tree(question, calls, episodes):
    task = {"id": question, "question": question, "answers": ["Paris"]}
    return {"task": task, "calls": calls, "episodes": episodes, "tools": []}


def nested_tree(question):
    """A lead, two planners and three workers for each. One worker fails, and one is excluded."""
    calls = [call("lead", 0, group='["pool 0", "lead"]', advantage=0.5, reward=1)]
    calls += [call("planner", 1, group=json.dumps([question, 1]), advantage=-1) for _ in range(2)]
    calls += [call("worker", 2, reply="long" * 40) for _ in range(6)]
    statuses = ["done", "failed", "done", "done", "excluded", "done"]
    episodes = [episode([0, 1 + n // 3, 3 + n], int(n == 0), s) for n, s in enumerate(statuses)]
    return tree(question, calls, episodes)
