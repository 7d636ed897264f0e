"""Holds what an agent has in its context, and writes that as chat messages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxagents.text.prompts import chat_messages_in, trimmable
from jaxagents.types.tree import Reply

Message = dict[str, Any]

Turn = tuple[Message, ...]
"""A Turn is one reply of the agent, and then the result of each of its tool calls."""

SUMMARY_REQUEST = (
    "Your context is full, and the turns above are about to be removed. Write the notes that you "
    "will go on from: what you have done, every fact that you still need, and what is left to do."
)
_BEFORE_SUMMARY = "\n\nYour notes on the work so far:\n"


@dataclass(frozen=True)
class History:
    """Holds an agent's context.

    Attributes:
        opening: The messages of its task, which are never dropped.
        turns: The turns that it can still see, oldest first.
        summary: What stands for the turns that it can no longer see.
    """

    opening: tuple[Message, ...]
    turns: tuple[Turn, ...] = ()
    summary: Reply | str | None = None

    @classmethod
    def of(cls, prompt: Sequence[Any]) -> "History":
        """Returns the history that begins with a prompt, in any form that `team.ask` takes."""
        messages = chat_messages_in(prompt) or [{"role": "user", "content": list(prompt)}]
        return cls(tuple(m.model_dump() if hasattr(m, "model_dump") else m for m in messages))

    def messages(self) -> list[Message]:
        """Returns the agent's next prompt."""
        opening = list(self.opening)
        if self.summary is not None:
            opening = _with_words_of_user(opening, _BEFORE_SUMMARY, self.summary)
        return [*opening, *(message for turn in self.turns for message in turn)]

    def summary_prompt(self, request: str) -> list[Message]:
        """Returns a prompt for a summary of all that is here. It begins as the agent's did."""
        return _with_words_of_user(self.messages(), "\n\n", request)

    def then(self, turn: Turn) -> "History":
        """Returns the history with one more turn."""
        return replace(self, turns=(*self.turns, turn))

    def trimmable(self) -> "History":
        """Returns the history with tool results that may lose their ends, in order to fit."""

        def cut(message: Message) -> Message:
            is_result = message["role"] == "tool"
            return message | {"content": trimmable(message["content"])} if is_result else message

        return replace(self, turns=tuple(tuple(map(cut, turn)) for turn in self.turns))


def _with_words_of_user(messages: list[Message], gap: str, words: Any) -> list[Message]:
    """Adds words to the last message, or after an assistant's in a new one.

    Some templates refuse a user's message that follows another, or that follows a tool's result.
    """
    *earlier, last = messages
    if last["role"] not in ("user", "tool"):
        return [*messages, {"role": "user", "content": [gap.lstrip(), words]}]
    return [*earlier, last | {"content": [last["content"], gap, words]}]
