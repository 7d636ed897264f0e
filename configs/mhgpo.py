"""MHGPO (arXiv 2506.02718). docs/methods.md says which values are the paper's and which ours."""

from jaxagents.configs._shared import ACCELERATOR, HOTPOTQA, HOTPOTQA_DEV, TINY, WIKIPEDIA
from ml_collections import ConfigDict

from jaxagents.config.recipes import sized

_COMMON = {
    "team": "jaxagents.teams.search:search_team",
    "reward": "jaxagents.teams.search:search_reward",
    "credit.rule": "backward",
    "loss.average": "role",
    "branching": {
        "rule": "fof",
        "group": 4,
        "roles": ["rewriter", "reranker", "answerer"],
        "probabilities": [0.7, 0.1, 0.2],
        "factors": [2, 2],
    },
}

_PAPER = {
    "steps": 177,  # One epoch of HotpotQA's 90,447 questions.
    "model.name": "meta-llama/Llama-3.1-8B-Instruct",
    "data": {
        "train": HOTPOTQA,
        "eval": HOTPOTQA_DEV,
        "eval_limit": 1000,
        "corpus": WIKIPEDIA,
        "encoder": "intfloat/e5-base-v2",  # The paper's Contriever is published only as a pickle.
    },
    "role": {"max_prompt_tokens": 3968, "max_tokens": 128},
    "rollout.tasks": 512,
    "branching.rule": "rr",
    "optimizer.learning_rate": 5e-7,
}

_SMALL = {
    "steps": 50,
    "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data": {"train": HOTPOTQA, "eval": HOTPOTQA_DEV, "eval_limit": 300},
    "team_options": {
        "prompts": "guided",
        "queries": 1,
        "expand": True,
        "hits": 4,
        "pick": 2,
        "passage_tokens": 72,
    },
    "reward_options": {"max_answer_words": 5, "answer_penalty": 0.2},
    "role": {"max_prompt_tokens": 320, "max_tokens": 12, "temperature": 0.8},
    "roles": {"rewriter": {"max_tokens": 8}, "reranker": {"max_tokens": 96}},
    "rollout.tasks": 8,
    "branching": {"rule": "rr", "group": 12, "probabilities": [0.05, 0.1, 0.85]},
    "loss": {"kl": 0.0, "drop_flat": True, "average": "call"},
    # A z-score would make a group that differs only in its penalties count like a right answer.
    "credit.advantage": "mean",
    "optimizer": {"learning_rate": 2e-5, "warmup_steps": 4, "decay_steps": 70},
    "checkpoint.every": 5,
}

_DEMO = {
    "steps": 150,
    "model.name": "tiny-matching",
    "data": {"train": "world:train", "eval": "world:test"},
    "team_options": {"prompts": "terse", "queries": 2, "hits": 3, "pick": 3},
    "role": {"max_prompt_tokens": 56, "max_tokens": 8},
    "warm_start": {
        "source": "jaxagents.demo.warm_starts.search:demonstrations",
        "steps": 1500,
        "learning_rate": 1.5e-3,
    },
    "rollout.tasks": 32,
    "loss.kl": 0.005,
}


def get_config(size: str = "paper") -> ConfigDict:
    return sized(size, _COMMON, paper=[ACCELERATOR, _PAPER], small=[_SMALL], demo=[TINY, _DEMO])
