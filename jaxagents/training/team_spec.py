"""A config's team, tools and reward, as the functions that it names."""

import inspect
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from jaxagents.config.functions import resolve, with_options
from jaxagents.config.roles import ENDPOINT, roles_of
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.endpoint import Endpoint
from jaxagents.rollout.judging import JUDGE
from jaxagents.rollout.toolbox import Tool
from jaxagents.text.chat import Chat
from jaxagents.tools.shipped import SHIPPED
from jaxagents.types.errors import UserError, unknown


def _is_async(function: Callable) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _toolbox(config: ConfigDict) -> dict[str, Tool]:
    options, tools = config.tool_options.to_dict(), dict[str, Tool]()
    for given in config.tools:
        function = resolve("tools", given, SHIPPED)
        tool = Tool(function, options.get(getattr(function, "__name__", ""), {}))
        if tools.setdefault(tool.name, tool) is not tool:
            raise UserError(f"Two tools are named {tool.name}.")
    # A recipe's options for a shipped tool may stay when a user leaves that tool out.
    for name in options.keys() - tools.keys() - SHIPPED.keys():
        raise unknown("tool in tool_options", name, tools)
    return tools


class TeamSpec:
    """The team, its tools and its reward. The reward is imported only if there is scoring to do."""

    def __init__(self, config: ConfigDict) -> None:
        self._config, self._tools = config, _toolbox(config)
        if not _is_async(resolve("team", config.team)):
            raise UserError("The team must be an `async def` function of a Team and a Task.")
        self._bound("team", training=False)

    def check_reward(self) -> None:
        reward = resolve("reward", self._config.reward)
        if "team" in inspect.signature(reward).parameters and not _is_async(reward):
            raise UserError("A reward that takes `team` must be an `async def` function.")
        self._bound("reward", training=False)

    def _bound(self, key: str, training: bool) -> Callable[..., Any]:
        """The team or the reward with its options. Outside training, `eval` may change some."""
        config, section = self._config, f"{key}_options"
        function = with_options(resolve(key, config[key]), config[section].to_dict(), section)
        changes = {} if training else config.eval[section].to_dict()
        return with_options(function, changes, f"eval.{section}")

    def rollout_config(
        self, chat: Chat, *, scored: bool = True, training: bool = False
    ) -> RolloutConfig:
        rollout = self._config.rollout
        default, named = roles_of(self._config)
        for name, role in {"": default, **named}.items():
            if role.weights == ENDPOINT and (scored or name != JUDGE):
                Endpoint(role.url, role.model, role.key_variable)  # It checks them.
        return RolloutConfig(
            self._bound("team", training),
            self._bound("reward", training) if scored else None,
            chat,
            named,
            default,
            tool_timeout=rollout.tool_timeout,
            max_calls=rollout.max_calls,
            failure_reward=rollout.failure_reward if training else 0.0,
            overlap=rollout.overlap,
            tools=self._tools,
        )
