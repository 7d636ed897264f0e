"""Trains one agent to answer with no retrieval. In the generated world it is a negative control."""

from ml_collections import ConfigDict

from jaxagents.config.recipes import build_config

_CHANGES = {"team_options.hits": 0, "data.corpus": ""}


def get_config(size: str = "paper") -> ConfigDict:
    """Returns the config of one size: `paper`, `small` or `demo`."""
    return build_config(f"retrieve_answer:{size}", _CHANGES)
