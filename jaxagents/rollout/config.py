"""Holds everything that stays the same from one episode of a rollout to the next."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from inspect import signature
from typing import Any

from jaxagents.config.roles import ENDPOINT, Role
from jaxagents.config.schema import default_of
from jaxagents.text.chat import Chat, Prompt, PromptOverflow
from jaxagents.text.prompts import as_messages
from jaxagents.text.rendering import Renderer
from jaxagents.text.template import ChatTemplate
from jaxagents.text.vocabulary import Vocabulary
from jaxagents.tools.function_calling import Tool
from jaxagents.types.tree import Passage

Search = Callable[[Sequence[str], int], Awaitable[list[list[Passage]]]]
"""A Search takes queries and a number k, and returns the top k passages of each query."""


@dataclass(frozen=True)
class RolloutConfig:
    """Holds a team, its reward, the settings of its roles, and the limits of an episode.

    Attributes:
        team: The team's function, which takes a `Team` and a `Task`.
        reward: The reward function, or None if episodes are not scored, as in `ask` and `serve`.
        chats: The chat template and tokenizer of each model, by the model's key.
        roles: The settings of the roles that the config names.
        default_role: The settings of every other role.
        open_search: Returns the corpus's search, or None if there is no corpus. It is called at
            each search, so that a team which never searches needs no corpus.
        tool_timeout: The default deadline of a tool, a reward or an endpoint, in seconds.
        max_calls: The most calls, tool uses and gathers that one scope may make.
        max_episode_calls: The most model calls that an episode may make, in all of its scopes.
        overlap: Whether the engine samples while tools, rewards and endpoints are at work.
        training: Whether episodes run as in training, which they also do in a diagnosis. A trained
            role then cannot be greedy.
        overlong: The length penalty, as (buffer in tokens, size). A buffer of zero turns it off.
        version: How many updates the weights that sample have had.
        tools: The tools of `Team.call`, by name.
    """

    team: Callable[..., Awaitable[Any]]
    reward: Callable[..., Any] | None
    chats: Mapping[str, Chat]
    roles: Mapping[str, Role] = field(default_factory=dict)
    default_role: Role = field(default_factory=Role)
    open_search: Callable[[], Search | None] = lambda: None
    tool_timeout: float = default_of("rollout.tool_timeout")
    max_calls: int = default_of("rollout.max_calls")
    max_episode_calls: int = default_of("rollout.max_episode_calls")
    overlap: bool = False
    training: bool = False
    overlong: tuple[int, float] = (0, 0.0)
    version: int = 0
    tools: Mapping[str, Tool] = field(default_factory=dict)

    @property
    def is_scored(self) -> bool:
        """Says whether this is training or evaluation. Elsewhere, no call is made twice."""
        return self.reward is not None

    @cached_property
    def trains_a_role(self) -> bool:
        """Says whether any role runs on weights that are trained."""
        return any(role.trained for role in (self.default_role, *self.roles.values()))

    @cached_property
    def reward_takes_team(self) -> bool:
        """Says whether the reward has a `team` parameter, through which it asks judges."""
        return self.reward is not None and "team" in signature(self.reward).parameters

    def role(self, name: str) -> Role:
        """Returns the settings of a role. Any name is a role."""
        return self.roles.get(name, self.default_role)

    def chat(self, role: str) -> Chat:
        """Returns what builds prompts for the model that a role runs on."""
        return self.chats[self.role(role).weights.model]

    def vocabulary(self, role: str) -> Vocabulary:
        """Returns the tokenizer of the model that a role runs on."""
        return self.chat(role).vocabulary

    def template(self, role: str, tools: bool = False) -> ChatTemplate:
        """Returns the template that writes a role's prompts, and by which its replies are read."""
        return self.chat(role).template(self._template_arguments(role), tools)

    def _template_arguments(self, name: str) -> Mapping[str, Any] | None:
        """Returns the arguments of a role's chat template, or None if it uses no template."""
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
        template_args: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """Returns the prompt of the role `name`, trimmed to fit. See `Chat.prompt` for the rest.

        Raises:
            PromptOverflow: It cannot fit. The message names the config key to raise.
        """
        role = self.role(name)
        messages = as_messages(parts, role.system)
        if (template := self._template_arguments(name)) is not None and template_args:
            template = {**template, **template_args}
        try:
            return self.chat(name).prompt(
                messages, role.max_prompt_tokens, prefix, template, renderer, tools, answers_at_once
            )
        except PromptOverflow as error:
            sets_its_limit = role.max_prompt_tokens != self.default_role.max_prompt_tokens
            section = f"roles.{name}" if sets_its_limit else "role"
            advice = f"Raise {section}.max_prompt_tokens for {name!r}."
            raise PromptOverflow(f"{error} {advice}", error.limit, error.length) from None
