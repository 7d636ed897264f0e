"""Trains an agent to keep the right notes, when what it reads does not fit its context."""

from jaxagents.configs._shared import TINY
from ml_collections import ConfigDict

from jaxagents.config.recipes import sized

_DEMO = {
    "steps": 70,
    "model.name": "tiny-matching:diary",
    "team": "jaxagents.demo.worlds.diary:reader_team",
    "reward": "jaxagents.demo.worlds.diary:reader_reward",
    "data": {"train": "world:diary/train", "eval": "world:diary/test"},
    # Three pages fit the reader's prompt, or two beside its notes.
    "role": {"max_prompt_tokens": 40, "max_tokens": 4},
    "roles.summariser": {"max_prompt_tokens": 48, "max_tokens": 4},
    "warm_start": {"source": "jaxagents.demo.warm_starts.agents:reading", "steps": 400},
    "rollout.tasks": 12,
    "branching.group": 8,
    "loss.kl": 0.005,
    "eval.every": 0,
}


def get_config(size: str = "demo") -> ConfigDict:
    """Returns the config. This recipe has only the size `demo`."""
    return sized(size, {}, demo=[TINY, _DEMO])
