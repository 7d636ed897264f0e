"""Trains a Rewriter, a Reranker and an Answerer with MHGPO (arXiv 2506.02718).

docs/methods.md says which values are the paper's and which are ours.
"""

from jaxagents.configs._shared import (
    ACCELERATOR,
    HOTPOTQA,
    HOTPOTQA_DEV,
    POPQA,
    POPQA_DEV,
    TINY,
    WIKIPEDIA,
)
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
    "steps": 36,
    "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    # Sets take turns by their sizes. Most turns go to PopQA, where one passage is enough.
    "data": {
        "train": [*POPQA, f"{HOTPOTQA}[:400]"],
        "eval": [POPQA_DEV, HOTPOTQA_DEV],
        "eval_limit": 200,
    },
    # The Answerer reads one passage, so the Reranker's choice matters.
    "team_options": {"prompts": "quoted", "queries": 1, "hits": 3, "pick": 1, "passage_tokens": 80},
    "reward_options.answer_penalty": 0.0,
    "role": {"max_prompt_tokens": 320, "max_tokens": 12, "temperature": 0.8},
    "roles": {"rewriter.max_tokens": 16, "reranker": {"max_prompt_tokens": 192, "max_tokens": 96}},
    "rollout.tasks": 6,
    "branching.group": 8,
    "loss": {"kl": 0.0, "drop_flat": True, "average": "token"},
    # A z-score would make a group that differs by one stray word count like a right answer.
    "credit.advantage": "mean",
    "optimizer": {"learning_rate": 2e-5, "warmup_steps": 4, "decay_steps": 70},
    "checkpoint.every": 6,
}

# These are layered on `small`. The Answerer is taught to read two passages, and is then frozen.
_MULTIHOP = {
    "steps": 40,
    "model.remat": "none",
    "data": {"train": f"{HOTPOTQA}[512:1512]", "eval": HOTPOTQA_DEV},
    "warm_start": {
        "source": "jaxagents.teams.warm_starts:reading",
        # An Answerer that had learned the answers of `data.train` would need no evidence for them.
        "tasks": f"{HOTPOTQA}[:512]",
        "steps": 64,
        "batch": 8,
        "learning_rate": 1.5e-4,
    },
    "team_options": {"prompts": "guided", "hits": 6, "pick": 2},
    "role": {"max_prompt_tokens": 384, "max_tokens": 32},
    "roles": {
        "rewriter.max_tokens": 32,
        "reranker.max_prompt_tokens": 384,
        "answerer": {"weights": "frozen", "temperature": 0.0, "max_tokens": 48},
    },
    "checkpoint.every": 10,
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
    """Returns the config of one size: `paper`, `small`, `multihop` or `demo`."""
    sizes = {"paper": [ACCELERATOR, _PAPER], "small": [_SMALL], "demo": [TINY, _DEMO]}
    return sized(size, _COMMON, **sizes, multihop=[_SMALL, _MULTIHOP])
