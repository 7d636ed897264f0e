"""A config's team, reward, branching rule and credit rules, as the functions that it names."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxagents.config.functions import resolve, with_options
from jaxagents.credit import assignment
from jaxagents.credit.rules import Batch, Credit, CreditRule
from jaxagents.credit.table import Target, loss_table
from jaxagents.errors import UserError
from jaxagents.rollout import branching
from jaxagents.rollout.chat import Chat
from jaxagents.rollout.growing import Seed
from jaxagents.rollout.setting import FROZEN, POLICY, Role, Setting
from jaxagents.run.models import from_section
from jaxagents.tree import Call, Task, Tree

_BRANCHING, _CREDIT = 1, 2  # Separate random streams.


def roles_of(config: ConfigDict) -> tuple[Role, dict[str, Role]]:
    """The default role, and those with settings of their own."""
    common = config.role.to_dict()

    def role(own: dict) -> Role:
        template_args = {**common["template_args"], **own.get("template_args", {})}
        return from_section(Role, {**common, **own, "template_args": template_args})

    return role({}), {name: role(own) for name, own in config.roles.to_dict().items()}


def uses_frozen_weights(config: ConfigDict) -> bool:
    default, named = roles_of(config)
    return any(role.weights == FROZEN for role in (default, *named.values()))


class Players:
    """The team and its reward. The reward is imported only when something is to be scored."""

    def __init__(self, config: ConfigDict) -> None:
        self._config = config
        team = resolve("team", config.team)
        if not any(map(inspect.iscoroutinefunction, (team, type(team).__call__))):
            raise UserError("The team must be an `async def` function of a Team and a Task.")
        self.team = with_options(team, config.team_options.to_dict(), "team_options")

    @cached_property
    def reward(self) -> Callable[..., Any]:
        reward = resolve("reward", self._config.reward)
        return with_options(reward, self._config.reward_options.to_dict(), "reward_options")

    def setting(self, chat: Chat, *, scored: bool = True) -> Setting:
        rollout = self._config.rollout
        default, named = roles_of(self._config)
        return Setting(
            self.team,
            self.reward if scored else None,
            chat,
            named,
            default,
            tool_timeout=rollout.tool_timeout,
            max_calls=rollout.max_calls,
            failure_reward=rollout.failure_reward,
        )


class Method:
    """Where to fork, and who gets the credit."""

    def __init__(self, config: ConfigDict) -> None:
        self._config = config
        self._branch = resolve("branching.rule", config.branching.rule, branching.RULES)
        rule = resolve("credit.rule", config.credit.rule, assignment.RULES)
        self._rule = with_options(rule, config.credit.options.to_dict(), "credit.options")
        self._role_rules = {
            name: resolve(f"roles.{name}.credit", own.credit, assignment.RULES)
            for name, own in config.roles.items()
            if own.get("credit")
        }
        self.needs_anchor = any(map(self._kl, [None, *config.roles]))
        default, named = roles_of(config)
        for name, role in {"role": default, **named}.items():
            if role.weights == POLICY and role.temperature == 0:
                raise UserError(f"{name!r} is trained, so its temperature must be above zero.")
        self.seeds(0, [Task("")])  # The rule checks its options.

    def seeds(self, step: int, tasks: Sequence[Task]) -> list[Seed]:
        config, section = self._config, self._config.branching
        rng = np.random.default_rng([config.seed, step, _BRANCHING])
        choice = branching.Branching(
            section.group, rng, section.roles, section.probabilities, section.factors
        )
        return [
            Seed(task, (config.seed, step, index, number), plan)
            for index, task in enumerate(tasks)
            for number, plan in enumerate(self._branch(choice))
        ]

    def credit(self, step: int, trees: Sequence[Tree]) -> tuple[dict[Call, Credit], list[Target]]:
        config = self._config
        rng = np.random.default_rng([config.seed, step, _CREDIT])
        if config.credit.shuffle:
            trees = assignment.with_shuffled_outcomes(trees, rng)
        batch = Batch(trees, rng, config.branching.group, config.credit.advantage)
        credits = assignment.assign_credit(batch, self._rule_of)
        return credits, loss_table(
            trees,
            credits,
            average=config.loss.average,
            kl={role: self._kl(role) for role in {call.role for call in credits}},
            entropy=config.loss.entropy,
            drop_flat=config.loss.drop_flat,
        )

    def _rule_of(self, role: str) -> CreditRule:
        return self._role_rules.get(role, self._rule)

    def _kl(self, role: str | None) -> float:
        return self._config.roles.to_dict().get(role, {}).get("kl", self._config.loss.kl)
