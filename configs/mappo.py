"""MAPPO: MHGPO's team with a critic in place of groups."""

from ml_collections import ConfigDict

from jaxagents.config.recipes import build_config

_CHANGES = {"credit.rule": "critic", "branching.rule": "fof", "learner.minibatches": 2}
# At the policy's rate, the tiny critic is still near the mean when the demo ends.
_DEMO = {"critic.learning_rate": 3e-3}


def get_config(size: str = "paper") -> ConfigDict:
    return build_config(f"mhgpo:{size}", _CHANGES | (_DEMO if size == "demo" else {}))
