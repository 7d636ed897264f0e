"""The tags between which a model writes its thought, before the rest of its reply."""

from enum import Enum
from typing import NamedTuple


class ThoughtTags(NamedTuple):
    """Holds one family's way to mark a thought."""

    open: str
    close: str
    padding: str = ""
    """The white space that the family writes inside each tag."""
    gap: str = ""
    """The white space that it writes between the thought and the rest."""
    answer: str = ""
    """The header that it writes before an answer, whether or not a thought came first."""

    def split(self, text: str, opened: bool = False) -> tuple[str | None, str]:
        """Returns the thought that `text` begins with, or None, and what follows it.

        `opened` says that the prompt has already written the opening tag.
        """
        if not (opened or text.lstrip().startswith(self.open)):
            return None, text
        thought, _, rest = text.lstrip().removeprefix(self.open).partition(self.close)
        return thought, rest

    @property
    def ending(self) -> str:
        """Returns the text that ends a thought and leads on to the rest of the reply."""
        return self.padding + self.close + self.gap

    def around(self, thought: str) -> str:
        """Returns a whole thought as the family writes it."""
        return self.open + self.padding + thought + self.ending


THINK = ThoughtTags("<think>", "</think>", padding="\n", gap="\n\n")
"""These are the tags of Qwen, SmolLM3 and DeepSeek, and of any model that has none of its own."""
THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
"""These are the names under which clients, files and templates keep a message's thought."""


class Thought(Enum):
    """Says where a prompt leaves the thought of the reply that follows it."""

    UNOPENED = "The model may open one itself."
    OPEN = "The reply begins inside its thought."
    CLOSED = "The thought is over, or thinking is turned off."
