"""Trains Search-R1 with GRPO. It is one agent that searches in a growing context."""

from jaxagents.configs._shared import search_recipe
from ml_collections import ConfigDict

_COMMON = {
    "team": "jaxagents.teams.baselines:searching_agent",
    "reward": "jaxagents.teams.baselines:searched_reward",
    "loss.average": "token",
}
_TWO_SEARCHES = {"team_options.searches": 2}


def get_config(size: str = "paper") -> ConfigDict:
    """Returns the config of one size: `paper`, `small` or `demo`."""
    return search_recipe(size, _COMMON, small=_TWO_SEARCHES, demo=_TWO_SEARCHES)
