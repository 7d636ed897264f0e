"""Trains a Leader, Searchers and an Answerer with MultiAgent-OPD (arXiv 2610.23234).

The Searchers learn from a teacher. That is stage 1, the recipe `cmas`, which is trained first.
"""

from jaxagents.configs import cmas
from jaxagents.configs._shared import search_recipe
from ml_collections import ConfigDict

# Prompted Critic shares TEAM, SMALL and DEMO.
TEAM = {
    "team": "jaxagents.teams.hierarchy:leader_team",
    "reward": "jaxagents.teams.hierarchy_rewards:leader_reward",
    "roles": {"leader.credit": "local", "answerer.credit": "candidates"},
    "eval.team_options.candidates": 1,
}
SMALL = cmas.SMALL | {
    "steps": 40,
    "team_options.waves": 1,
    "team_options.width": 1,
    "roles.leader": {"weights": "frozen", "temperature": 0.0, "max_tokens": 40},
    "rollout.tasks": 6,
    "branching.group": 6,
    "branching.roles": ["searcher"],
}
DEMO = {
    "team_options": {"waves": 1, "width": 2, "searches": 2},
    "credit.advantage": "mean",
    "rollout.tasks": 16,
}

_WITH_TEACHER = {
    "roles.searcher": {"credit": "teacher", "kl": 0.0},
    "loss.anchor": "teacher",
    "teacher": {"recipe": "cmas", "steps": 200},
}
_SMALL = {"teacher.recipe": "cmas:small", "teacher.steps": 50}
_DEMO = {
    "teacher.recipe": "cmas:demo",
    "teacher.steps": 100,
    # In so short a run, the Leader's gradient would drown a Searcher's of the paper's size.
    "roles.searcher.credit_options.coefficient": 1.0,
}


def get_config(size: str = "paper") -> ConfigDict:
    """Returns the config of one size: `paper`, `small` or `demo`."""
    return search_recipe(size, TEAM | _WITH_TEACHER, small=SMALL | _SMALL, demo=DEMO | _DEMO)
