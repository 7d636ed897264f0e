"""Train teams of LLM agents end to end with reinforcement learning.

`__all__` is the public API, which docs/api.md describes. Every submodule is internal.
"""

from typing import TYPE_CHECKING, Any

from jaxagents.types.engine import Completion, Engine, Request
from jaxagents.types.errors import ActionError, Outage, UserError
from jaxagents.types.tree import Call, Episode, Passage, Reply, Reward, Task, Tree

if TYPE_CHECKING:
    from jaxagents.api import diagnose, load, train
    from jaxagents.credit.rules import Batch, Credit, needs
    from jaxagents.inference.trained import TrainedTeam
    from jaxagents.learning.objectives import Tokens, sequence_level
    from jaxagents.rollout.branching import Branching, Fork, Plan
    from jaxagents.rollout.demonstrations import Demonstration
    from jaxagents.rollout.team import Team
    from jaxagents.rollout.tools import tool
    from jaxagents.text.prompts import trimmable
    from jaxagents.training.trainer import Trainer

__all__ = [
    "ActionError",
    "Batch",
    "Branching",
    "Call",
    "Completion",
    "Credit",
    "Demonstration",
    "Engine",
    "Episode",
    "Fork",
    "Outage",
    "Passage",
    "Plan",
    "Reply",
    "Request",
    "Reward",
    "Task",
    "Team",
    "Tokens",
    "TrainedTeam",
    "Trainer",
    "Tree",
    "UserError",
    "diagnose",
    "load",
    "needs",
    "sequence_level",
    "tool",
    "train",
    "trimmable",
]

# Imported on first use, so that `import jaxagents` neither takes seconds nor starts JAX.
_LAZY = {
    "credit.rules": ("Batch", "Credit", "needs"),
    "learning.objectives": ("Tokens", "sequence_level"),
    "rollout.branching": ("Branching", "Fork", "Plan"),
    "rollout.demonstrations": ("Demonstration",),
    "rollout.team": ("Team",),
    "rollout.tools": ("tool",),
    "text.prompts": ("trimmable",),
    "api": ("diagnose", "load", "train"),
    "inference.trained": ("TrainedTeam",),
    "training.trainer": ("Trainer",),
}


def __getattr__(name: str) -> Any:
    from importlib import import_module

    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
