"""Trains one agent with GRPO to answer from one search for the question itself."""

from jaxagents.configs._shared import search_recipe
from ml_collections import ConfigDict

_COMMON = {
    "team": "jaxagents.teams.baselines:retrieve_then_answer",
    "reward": "jaxagents.teams.baselines:searched_reward",
}
_DEMO = {
    # A question names no topic, so only all of a house's passages are sure to hold the fact.
    "team_options.hits": 15,
    "warm_start": {"source": "jaxagents.demo.warm_starts.reader:demonstrations", "batch": 24},
}


def get_config(size: str = "paper") -> ConfigDict:
    """Returns the config of one size: `paper`, `small` or `demo`."""
    return search_recipe(size, _COMMON, small={"team_options.hits": 3}, demo=_DEMO)
