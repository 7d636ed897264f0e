"""Passes a task's system message on to the roles that answer it."""

from typing import Any, cast

from jaxagents.rollout.team import Team
from jaxagents.text.prompts import as_messages, text_of
from jaxagents.types.tree import Task


def with_system_message(team: Team, task: Task) -> Team:
    """Returns a team whose prompts open with the task's system message, if the task has one.

    That message is among `task.info["messages"]`, where chat files and `serve` put it. It follows
    the role's own system prompt.
    """
    messages = task.info.get("messages")
    texts = [
        text_of(message.get("content"))
        for message in (messages if isinstance(messages, list) else ())
        if isinstance(message, dict) and message.get("role") in ("system", "developer")
    ]
    return cast(Team, _Instructed(team, texts)) if any(texts) else team


class _Instructed:
    """Stands in for a team, and adds a system message to all that it asks."""

    def __init__(self, team: Team, instructions: list[str]) -> None:
        self._team, self._instructions = team, instructions

    def __getattr__(self, name: str) -> Any:
        return getattr(self._team, name)

    async def ask(self, role: str, *prompt: Any, **options: Any) -> Any:
        system = "\n\n".join(filter(None, [self._team.system_prompt(role), *self._instructions]))
        messages = [{"role": who, "content": parts} for who, parts in as_messages(prompt, system)]
        return await self._team.ask(role, messages, **options)
