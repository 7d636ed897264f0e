"""MultiAgent-OPD (arXiv 2610.23234). Stage 1 is the recipe `cmas`, which this one trains first."""

from ml_collections import ConfigDict

from jaxagents.configs._shared import search_recipe

_COMMON = {
    "team": "jaxagents.teams.hierarchy:leader_team",
    "reward": "jaxagents.teams.hierarchy_rewards:leader_reward",
    "roles": {
        "leader.credit": "local",
        "searcher": {"credit": "teacher", "kl": 0.0},
        "answerer.credit": "candidates",
    },
    "loss": {"anchor": "teacher", "kl": 0.001},
    "eval.team_options.candidates": 1,
}
_PAPER = {"teacher": {"recipe": "cmas", "steps": 200}}
_SMALL = {
    "teacher": {"recipe": "cmas:small", "steps": 15},
    "steps": 10,
    "team_options": {"waves": 1, "width": 2, "searches": 2},
    "reward_options.format_penalty": 0.2,
    "roles.leader.max_tokens": 20,
    "credit.advantage": "mean",
}
_DEMO = {
    "teacher": {"recipe": "cmas:demo", "steps": 100},
    "team_options": {"waves": 2, "width": 2, "searches": 2},
    "rollout.tasks": 16,
}


def get_config(size: str = "paper") -> ConfigDict:
    return search_recipe(size, _COMMON, paper=_PAPER, small=_SMALL, demo=_DEMO)
