"""Prompted Critic: MultiAgent-OPD's team with a judge in place of the teacher, as in M-GRPO."""

from ml_collections import ConfigDict

from jaxagents.config.recipes import build_config
from jaxagents.teams.loop_warm_start import RUBRIC

_CHANGES = {
    "roles.searcher": {"credit": "judge", "credit_options.judged": 0.5, "kl": 0.001},
    "roles.judge": {"weights": "frozen", "temperature": 0.0},
    "reward_options": {"searcher_team_weight": 0.4, "searcher_format_weight": 0.1},
    "loss.anchor": "start",
    "teacher.recipe": "",
}


def get_config(size: str = "paper") -> ConfigDict:
    rubric = {"roles.searcher.credit_options.rubric": RUBRIC} if size == "demo" else {}
    return build_config(f"opd:{size}", _CHANGES | rubric)
