"""Trains the workers that a frozen orchestrator spawns, with credit for each worker."""

from jaxagents.configs._shared import TINY
from ml_collections import ConfigDict

from jaxagents.config.recipes import sized

_DEMO = {
    "steps": 80,
    "model.name": "tiny-matching:survey",
    "team": "jaxagents.demo.worlds.survey:survey_team",
    "reward": "jaxagents.demo.worlds.survey:survey_reward",
    "data": {"train": "world:survey/train", "eval": "world:survey/test"},
    "role": {"max_prompt_tokens": 80, "max_tokens": 4},
    "roles.orchestrator": {"weights": "frozen", "temperature": 0.0, "max_tokens": 28},
    "warm_start": {"source": "jaxagents.demo.warm_starts.agents:surveying", "steps": 1000},
    "rollout.tasks": 16,
    "optimizer.learning_rate": 1e-3,
    "loss.kl": 0.005,
    "eval.every": 0,
}


def get_config(size: str = "demo") -> ConfigDict:
    """Returns the config. This recipe has only the size `demo`."""
    return sized(size, {}, demo=[TINY, _DEMO])
