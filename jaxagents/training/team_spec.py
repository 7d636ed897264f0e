"""A config's team, tools and reward, as the functions that it names."""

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
from jaxagents.config.overrides import flatten, is_open
from jaxagents.config.roles import ENDPOINT, roles_of
from jaxagents.config.source import files_digest, function_digest, strings_in
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.endpoint import Endpoint
from jaxagents.rollout.judging import JUDGE
from jaxagents.rollout.toolbox import Tool
from jaxagents.rollout.tools import describe, name_of
from jaxagents.runs.inputs import Inputs
from jaxagents.support.progress import say
from jaxagents.support.secrets import HIDDEN, refuse_hidden, remember, without_secrets
from jaxagents.text.chat import Chat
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
    for given in config.tools:
        function = resolve("tools", given, SHIPPED)
        own = options.get(name := getattr(function, "__name__", ""), {})
        refuse_hidden(own, f"tool_options.{name}")
        tool = Tool(function, own)
        if tools.setdefault(tool.name, tool) is not tool:
            raise UserError(f"Two tools are named {tool.name}.")
    # A recipe's options for a shipped tool may stay when a user leaves that tool out.
    for name in options.keys() - tools.keys() - SHIPPED.keys():
        raise unknown("tool in tool_options", name, tools)
    return tools


def _strings(functions: list[Callable[..., Any]], options: list[ConfigDict]) -> set[str]:
    given = describe([section.to_dict() for section in options])
    return strings_in(functions) | set(re.findall(r"[\w-]+", given))


class TeamSpec:
    """The team, its tools and its reward. The reward is imported only if there is scoring to do."""

    def __init__(self, config: ConfigDict, stored: Inputs | None = None) -> None:
        """A run goes on with the defaults and the date that it `stored`."""
        refuse_unknown_secrets(config.to_dict())
        # An option that is an object, such as a client, shows its key only in its description.
        options = {key: value for key, value in flatten(config.to_dict()) if is_open(key)}
        remember(secrets_of(json.loads(describe(options)) | {"redact": config.redact}))
        self._config, self._tools, self._stored = config, _toolbox(config), stored or Inputs()
        self.date = self._stored.date or date.today().isoformat()
        self._functions: dict[str, Callable[..., Any]] = {}
        if not _is_async(resolve("team", config.team)):
            raise UserError("The team must be an `async def` function of a Team and a Task.")
        self._bound("team", training=False)

    def check_reward(self) -> None:
        reward = resolve("reward", self._config.reward)
        if "team" in inspect.signature(reward).parameters and not _is_async(reward):
            raise UserError("A reward that takes `team` must be an `async def` function.")
        self._bound("reward", training=False)

    @cached_property
    def source_digest(self) -> str:
        """A digest of the files that define the team, its tools and its reward."""
        own = (resolve(key, self._config[key]) for key in _KEYS)
        return files_digest([*own, *(tool.function for tool in self._tools.values())])

    @cached_property
    def reward_digest(self) -> str:
        """A digest of the reward function's own text."""
        return function_digest(resolve("reward", self._config.reward))

    @cached_property
    def strings(self) -> set[str]:
        """Those in the team, its tools and its options, which may be the names of its roles."""
        config, tools = self._config, (tool.function for tool in self._tools.values())
        options = [config.team_options, config.eval.team_options, config.tool_options]
        return _strings([resolve("team", config.team), *tools], options)

    @cached_property
    def reward_strings(self) -> set[str]:
        """The same for the reward, which may ask judges."""
        options = [self._config.reward_options, self._config.eval.reward_options]
        return _strings([resolve("reward", self._config.reward)], options)

    @cached_property
    def options(self) -> dict[str, dict[str, Any]]:
        """By function, the values that it takes from its code and not from the config."""
        return {self._name(key): self._own_options(key, self._function(key)) for key in _KEYS}

    def _name(self, key: str) -> str:
        function = resolve(key, self._config[key])
        return f"the {key} {name_of(function)}"

    def _own_options(self, key: str, function: Callable[..., Any]) -> dict[str, Any]:
        given = self._config[f"{key}_options"]
        found = {
            p.name: p.default
            for p in inspect.signature(function).parameters.values()
            if p.default is not p.empty
        }
        found |= getattr(function, "keywords", {})
        own = {name: value for name, value in found.items() if name not in given}
        # NaN is kept as text, as the number would differ from itself.
        described = json.loads(describe(own), parse_constant=_constant)
        remember(secrets_of(described))
        return without_secrets(described, secrets_of(self._config.to_dict()))

    def _function(self, key: str) -> Callable[..., Any]:
        """With the defaults that it had when the run began."""
        if key not in self._functions:
            function = resolve(key, self._config[key])
            before, now = (
                self._stored.options.get(self._name(key), {}),
                self._own_options(key, function),
            )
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
        """The team or the reward with its options. Outside training, `eval` may change some."""
        config, section = self._config, f"{key}_options"
        function = with_options(self._function(key), config[section].to_dict(), section)
        changes = {} if training else config.eval[section].to_dict()
        return with_options(function, changes, f"eval.{section}")

    def rollout_config(
        self, chats: Mapping[str, Chat], *, scored: bool = True, training: bool = False
    ) -> RolloutConfig:
        rollout = self._config.rollout
        default, named = roles_of(self._config)
        for name, role in {"": default, **named}.items():
            if role.weights != ENDPOINT or scored or name != JUDGE:
                refuse_hidden(vars(role), f"roles.{name}" if name else "role")
            if role.weights == ENDPOINT and (scored or name != JUDGE):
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
            overlap=rollout.overlap,
            training=training,
            overlong=(rollout.overlong_buffer * training, rollout.overlong_penalty),
            tools=self._tools,
        )
