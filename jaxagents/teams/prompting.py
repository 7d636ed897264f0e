"""Holds what the shipped teams' prompts have in common: their styles, and a task's system message.

A team has its prompts in a style for each size of model, which its option `prompts` names:

- `full` is for a capable model, which follows instructions and a worked example.
- `guided` is for a small pretrained model, which picks from choices or has its reply begun for it.
- `quoted` also begins the answer, so that a small model answers briefly before any training. Only
  the teams that search have it.
- `terse` is for the tiny model of a generated world, which knows few words.
"""

from collections.abc import Mapping
from typing import Any, TypedDict, TypeVar, cast

from jaxagents.rollout.team import Team
from jaxagents.text.prompts import as_messages, text_of
from jaxagents.types.errors import unknown
from jaxagents.types.tree import Task

T = TypeVar("T")


class Options(TypedDict, total=False):
    """Holds the keyword arguments of `team.ask` that begin a reply and end it."""

    prefix: str
    stop: str | tuple[str, ...]


END_OF_QUOTE = ('"', "\n")
"""These stop strings end a reply whose prefix has opened a quotation."""
QUOTED_ANSWER: Options = {"prefix": 'The answer is "', "stop": END_OF_QUOTE}


def style_named(styles: Mapping[str, T], name: str) -> T:
    """Returns the prompt style of that name, or raises a `UserError` that suggests another."""
    if name not in styles:
        raise unknown("prompt style", name, styles)
    return styles[name]


def as_turns(*contents: Any) -> list[dict[str, Any]]:
    """Returns chat messages that alternate between the user and the assistant.

    The `full` prompts open with a worked example in this form. A modest model copies a placeholder
    such as "your query" from an instruction, but it follows the form of a reply of its own. The
    examples' names are invented, so that none can be taken for an answer.
    """
    return [
        {"role": "assistant" if index % 2 else "user", "content": content}
        for index, content in enumerate(contents)
    ]


def with_system_message(team: Team, task: Task) -> Team:
    """Returns a team whose prompts open with the task's system message, if the task has one.

    That message is among `task.info["messages"]`, where chat files and `serve` put it. It follows
    the role's own system prompt.
    """
    if not isinstance(messages := task.info.get("messages"), list):
        return team
    texts = [
        text_of(message.get("content"))
        for message in messages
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
        """Asks as `Team.ask` does, with the instructions after the role's own system prompt."""
        system = "\n\n".join(filter(None, [self._team.system_prompt(role), *self._instructions]))
        messages = [{"role": who, "content": parts} for who, parts in as_messages(prompt, system)]
        return await self._team.ask(role, messages, **options)
