"""Everything that stays the same from one episode to the next."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxagents.rollout.chat import Chat, Prompt
from jaxagents.rollout.prompts import as_messages
from jaxagents.tree import Episode, Passage, Task

POLICY, FROZEN = "policy", "frozen"

Search = Callable[[Sequence[str], int], Awaitable[list[list[Passage]]]]


@dataclass(frozen=True)
class Role:
    system: str = ""
    temperature: float = 1.0
    max_tokens: int = 64
    max_prompt_tokens: int = 448
    weights: str = POLICY
    chat: bool = True
    template_args: Mapping[str, Any] = field(default_factory=dict)
    ignore_eos: bool = False


@dataclass(frozen=True)
class Setting:
    team: Callable[..., Awaitable[Any]]
    reward: Callable[[Episode, Task], Any] | None
    chat: Chat
    roles: Mapping[str, Role] = field(default_factory=dict)
    default_role: Role = Role()
    open_search: Callable[[], Search | None] = lambda: None
    """Called at each search, so that a team which never searches needs no corpus."""
    tool_timeout: float = 120.0
    max_calls: int = 256
    failure_reward: float = 0.0

    def role(self, name: str) -> Role:
        return self.roles.get(name, self.default_role)

    def prompt(self, name: str, parts: Sequence[Any], prefix: str = "") -> Prompt:
        role = self.role(name)
        messages, template = as_messages(parts, role.system), role.template_args
        return self.chat.prompt(
            messages, role.max_prompt_tokens, prefix, template if role.chat else None
        )
