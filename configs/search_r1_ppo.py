"""Trains Search-R1 with PPO, which has a critic in place of groups."""

from ml_collections import ConfigDict

from jaxagents.config.recipes import build_config

_CHANGES = {"credit.rule": "critic", "learner.minibatches": 2}


def get_config(size: str = "paper") -> ConfigDict:
    """Returns the config of one size: `paper`, `small` or `demo`."""
    return build_config(f"search_r1:{size}", _CHANGES)
