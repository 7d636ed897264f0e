"""Evaluates Search-o1: Search-R1's loop, untrained, with each result condensed by another call."""

from ml_collections import ConfigDict

from jaxagents.config.recipes import build_config

_CHANGES = {"team_options.condense": True, "steps": 0}


def get_config(size: str = "paper") -> ConfigDict:
    """Returns the config of one size: `paper`, `small` or `demo`."""
    return build_config(f"search_r1:{size}", _CHANGES)
