"""Lets an environment that scores itself get its gold, and report its reward."""

from dataclasses import replace
from typing import Any

from jaxagents.types.errors import UserError
from jaxagents.types.tree import Episode, Reply, Reward, Task


class SealedTask:
    """Stands for the whole task, with its gold, in code that must not read it.

    It shows nothing of the task, and a prompt refuses it. `team.use` and `team.env` open it.
    """

    def __repr__(self) -> str:
        return "SealedTask()"


def unsealed(args: tuple, kwargs: dict[str, Any], task: Task) -> tuple[tuple, dict[str, Any]]:
    """Returns a function's arguments with the whole task in place of each `SealedTask`."""

    def opened(value: Any) -> Any:
        return task if isinstance(value, SealedTask) else value

    return tuple(map(opened, args)), {name: opened(value) for name, value in kwargs.items()}


def add_reward(episode: Episode, value: float, reply: Reply | None, role: str | None) -> None:
    """Adds to `episode.reported`: to a call's local reward, a role's outcome, or the outcome."""
    reward = episode.reported or Reward(0.0)
    if reply is not None and role is not None:
        raise UserError("team.reward takes a reply or a role, and not both.")
    if reply is not None:
        call = next((call for call in reversed(episode.calls) if call.reply is reply), None)
        if call is None:
            raise UserError("team.reward takes a reply from earlier in the same episode.")
        earned = reward.local_to(call).get("step", 0.0) + value
        episode.reported = replace(reward, local={**reward.local, call: {"step": earned}})
    elif role is not None:
        earned = reward.outcomes.get(role, 0.0) + value
        episode.reported = replace(reward, outcomes={**reward.outcomes, role: earned})
    else:
        episode.reported = replace(reward, outcome=reward.outcome + value)
