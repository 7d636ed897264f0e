"""Everything that stays the same from one episode to the next."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from inspect import signature
from typing import Any

from jaxagents.config.roles import ENDPOINT, Role, model_of
from jaxagents.rollout.toolbox import Tool
from jaxagents.text.chat import Chat, Prompt, PromptOverflow
from jaxagents.text.prompts import as_messages
from jaxagents.text.rendering import Renderer
from jaxagents.text.template import ChatTemplate
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.types.tree import Passage

Search = Callable[[Sequence[str], int], Awaitable[list[list[Passage]]]]


@dataclass(frozen=True)
class RolloutConfig:
    team: Callable[..., Awaitable[Any]]
    reward: Callable[..., Any] | None
    chats: Mapping[str, Chat]
    """By the model's key."""
    roles: Mapping[str, Role] = field(default_factory=dict)
    default_role: Role = field(default_factory=Role)
    open_search: Callable[[], Search | None] = lambda: None
    """Called at each search, so that a team which never searches needs no corpus."""
    tool_timeout: float = 120.0
    max_calls: int = 256
    overlap: bool = False
    training: bool = False
    overlong: tuple[int, float] = (0, 0.0)
    """The length penalty's buffer, in tokens, and its size."""
    version: int = 0
    """Of the weights that sample."""
    tools: Mapping[str, Tool] = field(default_factory=dict)

    @property
    def is_scored(self) -> bool:
        """Whether this is training or evaluation. Elsewhere, no call is made twice."""
        return self.reward is not None

    @cached_property
    def trains_a_role(self) -> bool:
        return any(role.trained for role in (self.default_role, *self.roles.values()))

    @cached_property
    def reward_takes_team(self) -> bool:
        return self.reward is not None and "team" in signature(self.reward).parameters

    def role(self, name: str) -> Role:
        return self.roles.get(name, self.default_role)

    def chat(self, role: str) -> Chat:
        return self.chats[model_of(self.role(role).weights)]

    def vocabulary(self, role: str) -> Vocabulary:
        return self.chat(role).vocabulary

    def template(self, role: str, tools: bool = False) -> ChatTemplate:
        """Returns the template that writes a role's prompts, and by which its replies are read."""
        return self.chat(role).template(self._template_arguments(role), tools)

    def _template_arguments(self, name: str) -> Mapping[str, Any] | None:
        role = self.role(name)
        return role.template_args if role.chat and role.weights != ENDPOINT else None

    def prompt(
        self,
        name: str,
        parts: Sequence[Any],
        prefix: str = "",
        renderer: Renderer | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        answers_at_once: bool = False,
    ) -> Prompt:
        role = self.role(name)
        messages = as_messages(parts, role.system)
        template = self._template_arguments(name)
        try:
            return self.chat(name).prompt(
                messages, role.max_prompt_tokens, prefix, template, renderer, tools, answers_at_once
            )
        except PromptOverflow as error:
            own = role.max_prompt_tokens != self.default_role.max_prompt_tokens
            key = f"roles.{name}" if own else "role"
            advice = f"Raise {key}.max_prompt_tokens for {name!r}."
            raise PromptOverflow(f"{error} {advice}", error.limit) from None
