"""Holds what collaborative writing and coding share. The paper gives no values: all are ours."""

from collections.abc import Mapping
from typing import Any

from jaxagents.configs._shared import ACCELERATOR, TINY
from ml_collections import ConfigDict

from jaxagents.config.recipes import sized

_COMMON = {
    "credit.rule": "joint",
    "branching.group": 8,
    "loss.average": "episode",
    # Evaluations score quality alone, and show the costs beside it.
    "eval.reward_options": {"speed_weight": 0, "talk_weight": 0, "rule_weight": 0},
}
_PAPER = {
    "steps": 200,
    "model.name": "Qwen/Qwen3-4B-Instruct-2507",
    "role": {"max_prompt_tokens": 3584, "max_tokens": 512},
    "rollout": {"tasks": 16, "overlap": True, "tool_timeout": 600},
    "optimizer.learning_rate": 1e-6,
}
_SMALL = {
    "steps": 8,
    "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data.eval_limit": 32,
    "team_options": {"prompts": "guided", "rounds": 6, "tokens": 512, "message_tokens": 12},
    "role": {"max_prompt_tokens": 320, "max_tokens": 80, "temperature": 0.7},
    "rollout.tasks": 2,
    "branching.group": 6,
    "loss": {"kl": 0.0, "drop_flat": True},
    "optimizer": {"learning_rate": 2e-5, "warmup_steps": 2},
    "learner.pack_tokens": [512, 1024],
    "eval.sample": True,
    "checkpoint.every": 4,
}
_DEMO = {
    "steps": 60,
    "team_options": {"prompts": "terse", "rounds": 6, "tokens": 96, "message_tokens": 8},
    "role": {"max_prompt_tokens": 112, "max_tokens": 16},
    "warm_start.steps": 400,
    "rollout.tasks": 8,
    "loss.kl": 0.005,
    "eval.every": 30,
    "checkpoint.every": 30,
}


def collab_recipe(size: str, common: Mapping[str, Any], **by_size: Mapping[str, Any]) -> ConfigDict:
    """Returns a config: the shared settings, then `common`, then the recipe's for that size."""
    shared = {"paper": [ACCELERATOR, _PAPER], "small": [_SMALL], "demo": [TINY, _DEMO]}
    sizes = {name: [*layers, common, by_size.get(name, {})] for name, layers in shared.items()}
    return sized(size, _COMMON, **sizes)
