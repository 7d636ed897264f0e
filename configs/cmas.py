"""Trains C-MAS + RL, a Searcher and Answerer cascade. It is also MultiAgent-OPD's stage 1."""

from jaxagents.configs._shared import POPQA, POPQA_DEV, search_recipe
from ml_collections import ConfigDict

_COMMON = {
    "team": "jaxagents.teams.hierarchy:cascade_team",
    "reward": "jaxagents.teams.hierarchy_rewards:cascade_reward",
    "roles": {"searcher.credit": "local", "answerer.credit": "candidates"},
    "eval.team_options.candidates": 1,
}
_DEMO = {"team_options.searches": 2}

# Stage 2 and Prompted Critic share it. The Answerer is frozen, so any gain is the Searcher's.
SMALL = {
    "steps": 50,
    "data": {"train": POPQA, "eval": POPQA_DEV, "eval_limit": 200},
    "team_options": {"prompts": "quoted", "searches": 1, "candidates": 1, "passage_tokens": 96},
    # Many of an untrained model's reports are cut off, and a full penalty would drown the rest.
    "reward_options.format_penalty": 0.2,
    "role.max_tokens": 14,
    "roles.answerer": {"weights": "frozen", "temperature": 0.0},
    "rollout.tasks": 8,
    "branching.group": 8,
    "credit.advantage": "mean",
    "loss": {"kl": 0.0, "average": "token"},
    "optimizer": {"learning_rate": 3e-5, "warmup_steps": 3, "decay_steps": 60},
    "eval.sample": True,
    "checkpoint.every": 10,
}


def get_config(size: str = "paper") -> ConfigDict:
    """Returns the config of one size: `paper`, `small` or `demo`."""
    return search_recipe(size, _COMMON, small=SMALL, demo=_DEMO)
