"""Trains a planner, writers and a reviewer to write articles together (arXiv 2512.24609).

Outside the demo, `data.train` must name a file of titles and abstracts.
"""

from jaxagents.configs._collab import collab_recipe
from ml_collections import ConfigDict

_COMMON = {
    "team": "jaxagents.teams.collab.writing:writing_team",
    "reward": "jaxagents.teams.collab.writing:writing_reward",
}
_SMALL = {"team_options": {"writers": 2, "sections": ["problem", "results"]}, "role.max_tokens": 48}
_DEMO = {
    "model.name": "tiny:texts",
    "data": {"train": "world:texts/train", "eval": "world:texts/test"},
    "team_options": {"writers": 2, "sections": ["town", "pet"]},
    "reward_options.min_words": 5,
    "warm_start.source": "jaxagents.demo.warm_starts.collab:writing_demonstrations",
}


def get_config(size: str = "paper") -> ConfigDict:
    """Returns the config of one size: `paper`, `small` or `demo`."""
    return collab_recipe(size, _COMMON, small=_SMALL, demo=_DEMO)
