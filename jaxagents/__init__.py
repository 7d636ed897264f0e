"""Train teams of LLM agents end to end with reinforcement learning.

`__all__` is the public API, which docs/api.md describes. Every submodule is internal.
"""

from typing import TYPE_CHECKING, Any

from jaxagents.errors import ActionError, UserError
from jaxagents.tree import Call, Episode, Passage, Reply, Reward, Task, Tree

if TYPE_CHECKING:
    from jaxagents.api import load, train
    from jaxagents.credit.rules import Batch, Credit
    from jaxagents.rollout.branching import Branching, Fork, Plan
    from jaxagents.rollout.demonstrations import Demonstration
    from jaxagents.rollout.prompts import trimmable
    from jaxagents.rollout.team import Team
    from jaxagents.rollout.tools import tool
    from jaxagents.run.trained import TrainedTeam

__all__ = [
    "ActionError",
    "Batch",
    "Branching",
    "Call",
    "Credit",
    "Demonstration",
    "Episode",
    "Fork",
    "Passage",
    "Plan",
    "Reply",
    "Reward",
    "Task",
    "Team",
    "TrainedTeam",
    "Tree",
    "UserError",
    "load",
    "tool",
    "train",
    "trimmable",
]

# Imported on first use, so that `import jaxagents` neither takes seconds nor starts JAX.
_LAZY = {
    "api": ("load", "train"),
    "credit.rules": ("Batch", "Credit"),
    "rollout.branching": ("Branching", "Fork", "Plan"),
    "rollout.demonstrations": ("Demonstration",),
    "rollout.prompts": ("trimmable",),
    "rollout.team": ("Team",),
    "rollout.tools": ("tool",),
    "run.trained": ("TrainedTeam",),
}


def __getattr__(name: str) -> Any:
    from importlib import import_module

    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
