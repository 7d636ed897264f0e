"""A config's branching rule and credit rules, as the functions that it names."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxagents.config.functions import resolve, with_options
from jaxagents.credit import assignment
from jaxagents.credit.rules import Batch, Credit, CreditRule, Models
from jaxagents.credit.table import Target, loss_table
from jaxagents.errors import UserError, unknown
from jaxagents.rollout import branching
from jaxagents.rollout.counterfactual import outcome_without
from jaxagents.rollout.growing import Annotator, Seed
from jaxagents.rollout.judging import JUDGE, grade_stints
from jaxagents.run.roles import roles_of
from jaxagents.tree import Call, Task, Tree

_BRANCHING, _CREDIT = 1, 2  # Separate random streams.


class _Rule(NamedTuple):
    credit: CreditRule
    need: str | None
    annotator: Annotator | None


def _bind(key: str, name: Any, options_key: str, options: dict[str, Any]) -> _Rule:
    function = resolve(key, name, assignment.RULES)
    rule, need = with_options(function, options, options_key), getattr(function, "need", None)
    annotator: Annotator | None = None
    given = {p.name: p.default for p in inspect.signature(rule).parameters.values()}
    if need == "judge":
        if not -1 < given["rubric"].find("{given}") < given["rubric"].find("{reply}"):
            raise UserError(f"{options_key}.rubric needs {{given}}, and after it {{reply}}.")
        annotator = partial(grade_stints, rubric=given["rubric"])
    if need == "counterfactual":
        if given["replace"] not in ("sample", "noop"):
            raise unknown(f"{options_key}.replace", given["replace"], ("sample", "noop"))
        annotator = partial(outcome_without, replace=given["replace"])
    return _Rule(rule, need, annotator)


class Method:
    """Where to fork, and who gets the credit."""

    def __init__(self, config: ConfigDict) -> None:
        self._config = config
        self._branch = resolve("branching.rule", config.branching.rule, branching.RULES)
        common = config.credit.options.to_dict()
        self._rule = _bind("credit.rule", config.credit.rule, "credit.options", common)
        self._role_rules = {
            name: _bind(
                f"roles.{name}.credit",
                own.get("credit") or config.credit.rule,
                f"roles.{name}.credit_options",
                ({} if own.get("credit") else common) | own.get("credit_options", {}),
            )
            for name, own in config.roles.to_dict().items()
            if own.get("credit") or own.get("credit_options")
        }
        self.needs = {rule.need for rule in (self._rule, *self._role_rules.values())}
        """What credit and the KL term need of `start`, `teacher`, `critic` and `judge`."""
        if any(map(self._kl, [None, *config.roles])):
            self.needs.add(config.loss.anchor)
        self._check_roles()
        self.seeds(0, [Task("")])  # The rule checks its options.

    def _check_roles(self) -> None:
        default, named = roles_of(self._config)
        for name, role in {"role": default, **named}.items():
            if role.trained and role.temperature == 0:
                raise UserError(f"{name!r} is trained, so its temperature must be above zero.")
        if "judge" in self.needs and named.get(JUDGE, default).trained:
            raise UserError(f"Credit by a judge needs roles.{JUDGE}.weights: frozen or endpoint.")

    def seeds(self, step: int, tasks: Sequence[Task]) -> list[Seed]:
        config, section = self._config, self._config.branching
        rng = np.random.default_rng([config.seed, step, _BRANCHING])
        choice = branching.Branching(
            section.group, rng, section.roles, section.probabilities, section.factors
        )
        return [
            Seed(task, (config.seed, step, index, number), plan, self._annotator_of)
            for index, task in enumerate(tasks)
            for number, plan in enumerate(self._branch(choice))
        ]

    def credit(
        self, step: int, trees: Sequence[Tree], models: Models
    ) -> tuple[dict[Call, Credit], list[Target]]:
        config = self._config
        rng = np.random.default_rng([config.seed, step, _CREDIT])
        if config.credit.shuffle:
            trees = assignment.with_shuffled_rewards(trees, rng)
        batch = Batch(trees, rng, config.branching.group, config.credit.advantage, models=models)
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
        return self._role_rules.get(role, self._rule).credit

    def _annotator_of(self, role: str) -> Annotator | None:
        return self._role_rules.get(role, self._rule).annotator

    def _kl(self, role: str | None) -> float:
        return self._config.roles.to_dict().get(role, {}).get("kl", self._config.loss.kl)
