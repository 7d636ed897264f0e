"""Search-R1: GRPO on one agent that searches in a growing context."""

from jaxagents.configs._shared import search_recipe
from ml_collections import ConfigDict

_COMMON = {
    "team": "jaxagents.teams.baselines:searching_agent",
    "reward": "jaxagents.teams.baselines:searched_reward",
    "loss.average": "token",
}
_SHORT = {"team_options.searches": 2}


def get_config(size: str = "paper") -> ConfigDict:
    return search_recipe(size, _COMMON, small=_SHORT, demo=_SHORT)
