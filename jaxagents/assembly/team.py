"""Finds the team, the tools and the reward that a config names, and binds their options."""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import date
from functools import cached_property, partial
from typing import Any

from ml_collections import ConfigDict

from jaxagents.config.credentials import refuse_unknown_secrets, secrets_of
from jaxagents.config.functions import resolve, with_options
from jaxagents.config.overrides import flatten
from jaxagents.config.roles import ENDPOINT, roles_of
from jaxagents.config.schema import is_option
from jaxagents.config.source import files_digest, function_digest, strings_in
from jaxagents.distributed import hosts
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.endpoint import Endpoint
from jaxagents.rollout.judging import JUDGE
from jaxagents.runs.inputs import Inputs
from jaxagents.support.describe import describe, name_of
from jaxagents.support.progress import say
from jaxagents.support.secrets import HIDDEN, refuse_hidden, remember, without_secrets
from jaxagents.text.chat import Chat
from jaxagents.tools.function_calling import Tool
from jaxagents.tools.shipped import SHIPPED
from jaxagents.types.errors import UserError, unknown

_KEYS = ("team", "reward")


def _is_async(function: Callable) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _constant(text: str) -> float | str:
    return text if text == "NaN" else float(text)


def _survives_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _survives_json(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_survives_json, value))
    return isinstance(value, str | int | float | None)


def _toolbox(config: ConfigDict) -> dict[str, Tool]:
    options, tools = config.tool_options.to_dict(), dict[str, Tool]()
    for listed in config.tools:
        function = resolve("tools", listed, SHIPPED)
        name = getattr(function, "__name__", "")
        refuse_hidden(options.get(name, {}), f"tool_options.{name}")
        tool = Tool(function, options.get(name, {}))
        if tools.setdefault(tool.name, tool) is not tool:
            raise UserError(f"Two tools are named {tool.name}.")
    # A recipe's options for a shipped tool may stay when a user leaves that tool out.
    for name in options.keys() - tools.keys() - SHIPPED.keys():
        raise unknown("tool in tool_options", name, tools)
    return tools


def _strings(functions: list[Callable[..., Any]], options: list[ConfigDict]) -> set[str]:
    described = describe([section.to_dict() for section in options])
    return strings_in(functions) | set(re.findall(r"[\w-]+", described))


class TeamSpec:
    """Holds the team, its tools and its reward. The reward is imported only when it must score.

    Attributes:
        date: What a chat template takes for today, which is the run's first day.
    """

    def __init__(self, config: ConfigDict, stored: Inputs | None = None) -> None:
        """Checks the team and its tools. A run keeps the defaults and the date that it `stored`."""
        refuse_unknown_secrets(config.to_dict())
        # An option that is an object, such as a client, shows its key only in its description.
        options = {key: value for key, value in flatten(config.to_dict()) if is_option(key)}
        remember(secrets_of(json.loads(describe(options)) | {"redact": config.redact}))
        self._config, self._tools, self._stored = config, _toolbox(config), stored or Inputs()
        self.date = hosts.all_gather(self._stored.date or date.today().isoformat())[0]
        self._functions: dict[str, Callable[..., Any]] = {}
        if not _is_async(resolve("team", config.team)):
            raise UserError("The team must be an `async def` function of a Team and a Task.")
        self._bound("team", training=False)

    def check_reward(self) -> None:
        """Imports the reward, and refuses one that cannot be called with its options."""
        reward = resolve("reward", self._config.reward)
        if "team" in inspect.signature(reward).parameters and not _is_async(reward):
            raise UserError("A reward that takes `team` must be an `async def` function.")
        self._bound("reward", training=False)

    @cached_property
    def source_digest(self) -> str:
        """Returns a digest of the files that define the team, its tools and its reward."""
        functions = (resolve(key, self._config[key]) for key in _KEYS)
        return files_digest([*functions, *(tool.function for tool in self._tools.values())])

    @cached_property
    def reward_digest(self) -> str:
        """Returns a digest of the reward function's own text."""
        return function_digest(resolve("reward", self._config.reward))

    @cached_property
    def strings(self) -> set[str]:
        """Returns the strings in the team, its tools and its options, which may name its roles."""
        config, tools = self._config, (tool.function for tool in self._tools.values())
        options = [config.team_options, config.eval.team_options, config.tool_options]
        return _strings([resolve("team", config.team), *tools], options)

    @cached_property
    def reward_strings(self) -> set[str]:
        """Returns the strings in the reward and its options, as it may ask judges."""
        options = [self._config.reward_options, self._config.eval.reward_options]
        return _strings([resolve("reward", self._config.reward)], options)

    @cached_property
    def options(self) -> dict[str, dict[str, Any]]:
        """Returns the team's and the reward's options that come from code and not the config."""
        return {self._name(key): self._options_in_code(key, self._function(key)) for key in _KEYS}

    def _name(self, key: str) -> str:
        function = resolve(key, self._config[key])
        return f"the {key} {name_of(function)}"

    def _options_in_code(self, key: str, function: Callable[..., Any]) -> dict[str, Any]:
        parameters = inspect.signature(function).parameters.values()
        values = {p.name: p.default for p in parameters if p.default is not p.empty}
        values |= getattr(function, "keywords", {})
        in_code = {
            n: value for n, value in values.items() if n not in self._config[f"{key}_options"]
        }
        # NaN is kept as text, as the number would differ from itself.
        described = json.loads(describe(in_code), parse_constant=_constant)
        remember(secrets_of(described))
        return without_secrets(described, secrets_of(self._config.to_dict()))

    def _function(self, key: str) -> Callable[..., Any]:
        """Returns the team or the reward, with the defaults that it had when the run began."""
        if key not in self._functions:
            function = resolve(key, self._config[key])
            before = self._stored.options.get(self._name(key), {})
            now = self._options_in_code(key, function)
            parameters = inspect.signature(function).parameters
            kept = {
                name: before[name]
                for name in before.keys() & now.keys() - getattr(function, "keywords", {}).keys()
                if before[name] != now[name]
                and _survives_json(parameters[name].default)
                and HIDDEN not in repr(before[name])
            }
            for name, value in kept.items():
                say(
                    f"The run keeps {key}_options.{name}={value!r}, "
                    f"though the default is now {now[name]!r}."
                )
            self._functions[key] = partial(function, **kept) if kept else function
        return self._functions[key]

    def _bound(self, key: str, training: bool) -> Callable[..., Any]:
        """Returns the team or the reward with its options, of which `eval` may change some."""
        config, section = self._config, f"{key}_options"
        function = with_options(self._function(key), config[section].to_dict(), section)
        changes = {} if training else config.eval[section].to_dict()
        return with_options(function, changes, f"eval.{section}")

    def rollout_config(
        self, chats: Mapping[str, Chat], *, scored: bool = True, training: bool = False
    ) -> RolloutConfig:
        """Returns how this team's episodes run. The caller adds what they search."""
        rollout = self._config.rollout
        default, named = roles_of(self._config)
        for name, role in {"": default, **named}.items():
            if role.weights == ENDPOINT and name == JUDGE and not scored:
                continue  # Nothing will ask it.
            refuse_hidden(vars(role), f"roles.{name}" if name else "role")
            if role.weights == ENDPOINT:
                Endpoint(role.url, role.model, role.key_variable)  # It checks them.
        if scored:  # A template that writes today's date would give other prompts tomorrow.
            clock = {"strftime_now": date.fromisoformat(self.date).strftime}
            default = replace(default, template_args=clock | dict(default.template_args))
            named = {
                n: replace(r, template_args=clock | dict(r.template_args)) for n, r in named.items()
            }
        return RolloutConfig(
            self._bound("team", training),
            self._bound("reward", training) if scored else None,
            chats,
            named,
            default,
            tool_timeout=rollout.tool_timeout,
            max_calls=rollout.max_calls,
            max_episode_calls=rollout.max_episode_calls,
            overlap=rollout.overlap,
            training=training,
            overlong=(rollout.overlong_buffer if training else 0, rollout.overlong_penalty),
            tools=self._tools,
        )
