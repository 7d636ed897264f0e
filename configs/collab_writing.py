"""Trains a planner, writers and a reviewer to write articles together (arXiv 2512.24609).

Outside the demo, `data.train` must name a file of titles and abstracts.
"""

from jaxagents.configs._collab import collab_recipe
from ml_collections import ConfigDict

_COMMON = {
    "team": "jaxagents.teams.collab.writing:writing_team",
    "reward": "jaxagents.teams.collab.writing:writing_reward",
}
# The roles learn who does what, and when. A frozen scribe writes their texts, so a task's episodes
# differ only by their choices. An article can be finished in three of the four rounds.
_SMALL = {
    "steps": 16,
    "model.remat": "none",
    "lora": {"rank": 8, "alpha": 16},
    "data.eval_limit": 48,
    "warm_start": {
        "source": "jaxagents.teams.warm_starts:writing_choices",
        "steps": 12,
        "batch": 2,
        "learning_rate": 2e-5,
    },
    "team_options": {"rounds": 4, "scribe": "scribe"},
    "role": {"max_tokens": 44, "temperature": 1.0},
    "roles": {
        "scribe": {"weights": "frozen", "temperature": 0.0},
        # On shared weights, the writers all come to prefer the same section.
        **{f"writer{number}": {"weights": "adapter"} for number in (1, 2, 3)},
    },
    "rollout.tasks": 1,
    "branching.group": 16,
    "optimizer.learning_rate": 4e-4,
    "learner.pack_tokens": [256, 512],
    "eval.sample": False,
}
_DEMO = {
    "model.name": "tiny:texts",
    "data": {"train": "world:texts/train", "eval": "world:texts/test"},
    "team_options": {"writers": 2, "sections": ["town", "pet"]},
    "reward_options.min_words": 5,
    "warm_start.source": "jaxagents.demo.warm_starts.collab:writing_demonstrations",
}


def get_config(size: str = "paper") -> ConfigDict:
    """Returns the config of one size: `paper`, `small` or `demo`."""
    return collab_recipe(size, _COMMON, small=_SMALL, demo=_DEMO)
