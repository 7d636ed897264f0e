"""Trains a planner, coders and a tester to write programs together (arXiv 2512.24609)."""

from jaxagents.configs._collab import collab_recipe
from ml_collections import ConfigDict

_MBPP = "hf:google-research-datasets/mbpp/full"
_COMMON = {
    "team": "jaxagents.teams.collab.coding:coding_team",
    "reward": "jaxagents.teams.collab.coding:coding_reward",
    "data": {
        "train": f"{_MBPP}:train",
        "eval": [f"{_MBPP}:test", "hf:openai/openai_humaneval:test"],
    },
}
# So small a model cannot split a function into parts, and most of its groups pass no test.
_SMALL = {"team_options.coders": 1, "rollout.tasks": 4, "branching.group": 8, "role.max_tokens": 64}
_DEMO = {
    "model.name": "tiny:programs",
    "data": {"train": "world:programs/train", "eval": "world:programs/test"},
    "warm_start": {
        "source": "jaxagents.demo.warm_starts.collab:coding_demonstrations",
        "steps": 800,
    },
}


def get_config(size: str = "paper") -> ConfigDict:
    """Returns the config of one size: `paper`, `small` or `demo`."""
    return collab_recipe(size, _COMMON, small=_SMALL, demo=_DEMO)
