"""Trains the planner of AgentFlow's tool-using team (arXiv 2510.05592).

docs/methods.md says which values are the paper's and which are ours.
"""

from jaxagents.configs._shared import ACCELERATOR, NQ, POPQA_DEV, POPQA_WHOLE, TINY, WIKIPEDIA
from ml_collections import ConfigDict

from jaxagents.config.recipes import Preset, sized

_COMMON = {
    "team": "jaxagents.teams.flow:flow_team",
    "reward": "jaxagents.teams.flow:flow_reward",
    "role": {"weights": "frozen", "temperature": 0.0},
    "roles.planner": {"weights": "policy", "temperature": 1.0},
    # The analysis is greedy, so a task's episodes share it.
    "branching": {"rule": "fof", "group": 8, "roles": ["planner"]},
    "credit.rule": "outcome",
    "loss.average": "episode",
}

_PAPER = {
    "steps": 500,
    "model.name": "Qwen/Qwen2.5-7B-Instruct",
    "data": {
        "train": [NQ, "hf:zwhe99/DeepMath-103K:train"],
        "eval": "hf:RUC-NLPIR/FlashRAG_datasets/bamboogle/test.jsonl",
        "corpus": WIKIPEDIA,
    },
    # The paper also has wikipedia, web_search and read_page, which send queries to others.
    "tools": ["think", "python", "search"],
    "team_options": {"turns": 3, "result_tokens": 1024},
    "eval.team_options.turns": 10,
    "role": {"max_prompt_tokens": 18_432, "max_tokens": 2048},
    "roles.planner.temperature": 0.7,
    "loss.clip_high": 0.3,
    "learner.minibatches": 4,
    "rollout": {"tasks": 32, "overlap": True, "tool_timeout": 600},
    "optimizer.learning_rate": 1e-6,
}

_SMALL = {
    "steps": 12,
    "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "lora": {"rank": 16, "alpha": 32},
    "model.remat": "none",
    # PopQA's questions need a search, and the sums need a calculation.
    "data": {
        "train": [f"{POPQA_WHOLE}[24:357]", f"{POPQA_WHOLE}[557:976]", "world:sums/train[48:]"],
        "eval": [POPQA_DEV, "world:sums/test"],
        "eval_limit": 200,
    },
    # Untaught, the frozen roles fail even with the right tool, and the choice would earn nothing.
    "warm_start": {
        "source": "jaxagents.teams.warm_starts:using_tools",
        "tasks": [f"{POPQA_WHOLE}[:24]", f"{POPQA_WHOLE}[976:]", "world:sums/train[:48]"],
        "steps": 16,
        "batch": 6,
        "learning_rate": 4e-5,
    },
    "tools": ["think", "python", "search"],
    "tool_options": {"search": {"hits": 1}, "python": {"seconds": 3}},
    "team_options": {"prompts": "guided", "turns": 1, "result_tokens": 80},
    # So small a model is no judge, and is seldom exactly right.
    "reward_options.metric": Preset("hotpotqa_f1"),
    "role": {"max_prompt_tokens": 576, "max_tokens": 12},
    "roles.generator.system": "Answer in a few words.",
    "roles.executor.max_tokens": 20,
    "rollout.tasks": 6,
    "loss": {"kl": 0.0, "drop_flat": True},
    "optimizer": {"learning_rate": 2e-4, "warmup_steps": 2},
    "checkpoint.every": 5,
}

_DEMO = {
    "steps": 120,
    "model.name": "tiny:errands",
    "data": {"train": "world:errands/train", "eval": "world:errands/test"},
    "tools": [
        f"jaxagents.demo.worlds.errands:{name}"
        for name in ("master", "rival", "town", "craft", "pet")
    ],
    "team_options.prompts": "terse",
    "reward_options.metric": Preset("em"),
    "role": {"max_prompt_tokens": 60, "max_tokens": 4},
    "warm_start": {
        "source": "jaxagents.demo.warm_starts.flow:demonstrations",
        "steps": 500,
    },
    "rollout.tasks": 16,
    "loss.kl": 0.02,
    "optimizer": {"learning_rate": 7e-4, "decay_steps": 400},
    "eval.every": 60,
    "checkpoint.every": 60,
}


def get_config(size: str = "paper") -> ConfigDict:
    """Returns the config of one size: `paper`, `small` or `demo`."""
    return sized(size, _COMMON, paper=[ACCELERATOR, _PAPER], small=[_SMALL], demo=[TINY, _DEMO])
