"""A config's team, tools and reward, as the functions that it names."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

from ml_collections import ConfigDict

from jaxagents.config.functions import resolve, with_options
from jaxagents.errors import UserError, unknown
from jaxagents.rollout.chat import Chat
from jaxagents.rollout.endpoint import service_of
from jaxagents.rollout.judging import JUDGE
from jaxagents.rollout.setting import ENDPOINT, Setting
from jaxagents.rollout.toolbox import Tool
from jaxagents.run.roles import roles_of
from jaxagents.tools.shipped import SHIPPED


def _is_async(function: Callable) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _toolbox(config: ConfigDict) -> dict[str, Tool]:
    options, tools = config.tool_options.to_dict(), {}
    for given in config.tools:
        function = resolve("tools", given, SHIPPED)
        tool = Tool(function, options.get(getattr(function, "__name__", ""), {}))
        if tools.setdefault(tool.name, tool) is not tool:
            raise UserError(f"Two tools are named {tool.name}.")
    # A recipe's options for a shipped tool may stay when a user leaves that tool out.
    for name in options.keys() - tools.keys() - SHIPPED.keys():
        raise unknown("tool in tool_options", name, tools)
    return tools


class Players:
    """The team, its tools and its reward. The reward is imported only if there is scoring to do."""

    def __init__(self, config: ConfigDict) -> None:
        self._config = config
        team = resolve("team", config.team)
        if not _is_async(team):
            raise UserError("The team must be an `async def` function of a Team and a Task.")
        options = config.team_options.to_dict()
        self._in_training = with_options(team, options, "team_options")
        options |= config.eval.team_options.to_dict()
        self._in_use = with_options(team, options, "eval.team_options")
        self._tools = _toolbox(config)

    @cached_property
    def reward(self) -> Callable[..., Any]:
        reward = resolve("reward", self._config.reward)
        if "team" in inspect.signature(reward).parameters and not _is_async(reward):
            raise UserError("A reward that takes `team` must be an `async def` function.")
        return with_options(reward, self._config.reward_options.to_dict(), "reward_options")

    def setting(self, chat: Chat, *, scored: bool = True, training: bool = False) -> Setting:
        rollout = self._config.rollout
        default, named = roles_of(self._config)
        for name, role in {"": default, **named}.items():
            if role.weights == ENDPOINT and (scored or name != JUDGE):
                service_of(role, rollout.tool_timeout)
        return Setting(
            self._in_training if training else self._in_use,
            self.reward if scored else None,
            chat,
            named,
            default,
            tool_timeout=rollout.tool_timeout,
            max_calls=rollout.max_calls,
            failure_reward=rollout.failure_reward,
            overlap=rollout.overlap,
            tools=self._tools,
        )
