"""Trains one policy on both sides of Nim, and evaluates it against a random player."""

from jaxagents.configs._shared import ACCELERATOR, TINY
from ml_collections import ConfigDict

from jaxagents.config.recipes import sized

_COMMON = {
    "team": "jaxagents.teams.selfplay:nim_team",
    "reward": "jaxagents.teams.selfplay:game_reward",
    "data": {"train": "world:nim/train", "eval": "world:nim/test"},
    "eval.team_options.opponent": "random",
    "role": {"max_prompt_tokens": 128, "max_tokens": 2},
    "branching.group": 8,
    "loss.drop_flat": True,
}

_PAPER = {
    "steps": 200,
    "model.name": "Qwen/Qwen3-4B-Instruct-2507",
    "rollout.tasks": 64,
    "optimizer.learning_rate": 1e-6,
}

_SMALL = {
    "steps": 30,
    "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "team_options.prompts": "guided",
    "loss.kl": 0.0,
    "optimizer": {"learning_rate": 2e-5, "warmup_steps": 2},
}

_DEMO = {
    "steps": 60,
    "model.name": "tiny:nim",
    "team_options.prompts": "terse",
    "role.max_prompt_tokens": 8,
    "rollout.tasks": 16,
    "loss": {"kl": 0.0, "entropy": 0.05},
    "learner.pack_tokens": [512],
    "sampler.prefill_tokens": [64],
}


def get_config(size: str = "paper") -> ConfigDict:
    """Returns the config of one size: `paper`, `small` or `demo`."""
    return sized(size, _COMMON, paper=[ACCELERATOR, _PAPER], small=[_SMALL], demo=[TINY, _DEMO])
