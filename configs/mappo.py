"""Trains MHGPO's team with MAPPO, which has a critic in place of groups."""

from ml_collections import ConfigDict

from jaxagents.config.recipes import build_config

_CHANGES = {"credit.rule": "critic", "branching.rule": "fof", "learner.minibatches": 2}


def get_config(size: str = "paper") -> ConfigDict:
    """Returns the config of one size: `paper`, `small` or `demo`."""
    return build_config(f"mhgpo:{size}", _CHANGES)
