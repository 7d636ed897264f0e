"""C-MAS + RL: a Searcher and Answerer cascade. It is also MultiAgent-OPD's stage 1."""

from jaxagents.configs._shared import search_recipe
from ml_collections import ConfigDict

_COMMON = {
    "team": "jaxagents.teams.hierarchy:cascade_team",
    "reward": "jaxagents.teams.hierarchy_rewards:cascade_reward",
    "roles": {"searcher.credit": "local", "answerer.credit": "candidates"},
    "eval.team_options.candidates": 1,
}
_SHORT = {"team_options.searches": 2}
# Most of an untrained model's answers are cut off, and a full penalty would drown the rest.
_SMALL = _SHORT | {"reward_options.format_penalty": 0.2, "credit.advantage": "mean"}


def get_config(size: str = "paper") -> ConfigDict:
    return search_recipe(size, _COMMON, small=_SMALL, demo=_SHORT)
