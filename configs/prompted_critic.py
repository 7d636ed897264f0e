"""Trains Prompted Critic: MultiAgent-OPD's team with a judge and no teacher, as in M-GRPO."""

from jaxagents.configs import opd
from jaxagents.configs._shared import search_recipe
from ml_collections import ConfigDict

from jaxagents.demo.warm_starts.loop import RUBRIC

_COMMON = {
    "roles.searcher": {"credit": "judge", "credit_options.judged": 0.5},
    "roles.judge": {"weights": "frozen", "temperature": 0.0},
    "reward_options": {"searcher_team_weight": 0.4, "searcher_format_weight": 0.1},
}
_DEMO = {"roles.searcher.credit_options.rubric": RUBRIC}


def get_config(size: str = "paper") -> ConfigDict:
    """Returns the config of one size: `paper`, `small` or `demo`."""
    return search_recipe(size, opd.TEAM | _COMMON, small=opd.SMALL, demo=opd.DEMO | _DEMO)
