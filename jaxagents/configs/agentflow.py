"""AgentFlow (arXiv 2510.05592). docs/methods.md tells the paper's values from ours."""

from ml_collections import ConfigDict

from jaxagents.config.recipes import sized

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
    "model": {"name": "Qwen/Qwen2.5-7B-Instruct", "remat": "full"},
    "data": {
        "train": [
            "hf:RUC-NLPIR/FlashRAG_datasets/nq/train.jsonl",
            "hf:zwhe99/DeepMath-103K:train",
        ],
        "eval": "hf:RUC-NLPIR/FlashRAG_datasets/bamboogle/test.jsonl",
        "corpus": "hf:PeterJinGo/wiki-18-corpus/wiki-18.jsonl.gz",
    },
    # The paper also has wikipedia, web_search and read_page, which send queries to others.
    "tools": ["think", "python", "search"],
    "team_options": {"turns": 3, "result_tokens": 1024},
    "eval": {"every": 25, "team_options.turns": 10},
    "role": {"max_prompt_tokens": 6144, "max_tokens": 2048},
    "roles.planner.temperature": 0.5,
    "rollout": {"tasks": 32, "overlap": True, "tool_timeout": 600},
    "loss": {"kl": 0.001, "importance_cap": 2.0},
    "optimizer.learning_rate": 1e-6,
    "learner.pack_tokens": [4096, 8192],
    "sampler": {"pool_tokens": 262_144, "decode_rows": [16, 64], "prefill_tokens": [512, 4096]},
}

_SMALL = {
    "steps": 30,
    "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "lora": {"rank": 16, "alpha": 32},
    "data": {
        "train": ["hf:hotpotqa/hotpot_qa/distractor:train", "hf:openai/gsm8k/main:train"],
        "weights": [3, 1],
        "eval": ["hf:hotpotqa/hotpot_qa/distractor:validation", "hf:openai/gsm8k/main:test"],
        "eval_limit": 100,
    },
    "tools": ["think", "python", "search"],
    "tool_options": {"search": {"hits": 1}, "python": {"seconds": 3}},
    "team_options": {"prompts": "guided", "turns": 2, "result_tokens": 64},
    # So small a model is no judge, and is seldom exactly right.
    "reward_options.metric": "hotpotqa_f1",
    "role": {"max_prompt_tokens": 576, "max_tokens": 12},
    "roles": {"executor.max_tokens": 64, "thinker.max_tokens": 24},
    "rollout.tasks": 4,
    "loss": {"kl": 0.001, "drop_flat": True},
    "optimizer": {"learning_rate": 3e-4, "warmup_steps": 2},
    "eval.sample": True,
    "checkpoint.every": 5,
}

_DEMO = {
    "steps": 180,
    "model": {"name": "tiny:errands", "remat": "none"},
    "data": {"train": "world:errands/train", "eval": "world:errands/test"},
    "tools": [
        f"jaxagents.tasks.worlds.errands:{name}"
        for name in ("master", "rival", "town", "craft", "pet")
    ],
    "team_options.prompts": "terse",
    "reward_options.metric": "em",
    "role": {"max_prompt_tokens": 60, "max_tokens": 4},
    "warm_start": {
        "source": "jaxagents.teams.flow_warm_start:demonstrations",
        "steps": 500,
        "batch": 12,
        "learning_rate": 3e-3,
    },
    "rollout.tasks": 16,
    "loss": {"kl": 0.02, "drop_flat": True},
    "optimizer": {"learning_rate": 7e-4, "warmup_steps": 5, "decay_steps": 400},
    "learner.pack_tokens": [1024],
    "sampler": {"decode_rows": [128], "prefill_tokens": [1024], "steps_per_dispatch": 8},
    "eval": {"every": 60, "samples": 2},
    "checkpoint.every": 60,
}


def get_config(size: str = "paper") -> ConfigDict:
    return sized(size, _COMMON, paper=_PAPER, small=_SMALL, demo=_DEMO)
