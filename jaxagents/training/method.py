"""A config's branching rule and credit rules, as the functions that it names."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxagents.config.functions import resolve, with_options
from jaxagents.config.overrides import holds_function
from jaxagents.config.roles import TEACHER, model_of, roles_of
from jaxagents.config.source import files_digest
from jaxagents.credit import assignment
from jaxagents.credit.rules import Batch, Credit, CreditRule, CriticInputs
from jaxagents.credit.table import Target, loss_table
from jaxagents.learning import objectives
from jaxagents.rollout import branching
from jaxagents.rollout.counterfactual import outcome_without
from jaxagents.rollout.judging import JUDGE, RUBRIC, grade_trajectories
from jaxagents.rollout.runner import Annotator, Rollout
from jaxagents.training.sharing import Share, credit_in_parts
from jaxagents.types.errors import UserError, unknown
from jaxagents.types.tree import Call, Task, Tree

_BRANCHING, _CREDIT = 1, 2  # Separate random streams.


class BoundRule:
    """A credit rule with its options, and what it needs."""

    def __init__(self, key: str, name: Any, options_key: str, options: dict[str, Any]) -> None:
        function = resolve(key, name, assignment.RULES)
        self.credit: CreditRule = with_options(function, options, options_key)
        marked = getattr(function, "func", function)  # A partial has its function's needs.
        self.needs: frozenset[str] = getattr(
            function, "needs", getattr(marked, "needs", frozenset())
        )
        self.critic_inputs: CriticInputs | None = getattr(marked, "critic_inputs", None)
        self.reach: str = getattr(marked, "reach", "")
        self.annotators: list[Annotator] = []
        parameters = inspect.signature(self.credit).parameters.values()
        given = {p.name: p.default for p in parameters if p.default is not p.empty}
        if "judge" in self.needs:
            rubric = given.get("rubric", RUBRIC)
            if not -1 < rubric.find("{given}") < rubric.find("{reply}"):
                raise UserError(f"{options_key}.rubric needs {{given}}, and after it {{reply}}.")
            self.annotators.append(partial(grade_trajectories, rubric=rubric))
        if "counterfactual" in self.needs:
            if (stand_in := given.get("replace", "sample")) not in ("sample", "noop"):
                raise unknown(f"{options_key}.replace", stand_in, ("sample", "noop"))
            self.annotators.append(partial(outcome_without, replace=stand_in))


class Method:
    """Where to fork, and who gets the credit."""

    def __init__(self, config: ConfigDict) -> None:
        self._config = config
        branch = resolve("branching.rule", config.branching.rule, branching.RULES)
        self._branch = with_options(branch, config.branching.options.to_dict(), "branching.options")
        common = config.credit.options.to_dict()
        self._rule = BoundRule("credit.rule", config.credit.rule, "credit.options", common)
        self._role_rules = {
            name: BoundRule(
                f"roles.{name}.credit",
                own.get("credit") or config.credit.rule,
                f"roles.{name}.credit_options",
                ({} if own.get("credit") else common) | own.get("credit_options", {}),
            )
            for name, own in config.roles.to_dict().items()
            if own.get("credit") or own.get("credit_options")
        }
        self.needs = set(self._rule.needs).union(*(r.needs for r in self._role_rules.values()))
        """What credit and the KL term need of `start`, `teacher`, `critic` and `judge`."""
        if any(map(self._kl, [None, *config.roles])):
            self.needs.add(config.loss.anchor)
        self._check_roles()
        self.rules = (self._rule, *self._role_rules.values())
        functions = [self._branch, *(rule.credit for rule in self.rules)]
        functions.append(objectives.Objective.of(config.loss).function)
        if holds_function("data.weights", config.data.weights):
            functions.append(resolve("data.weights", config.data.weights))
        self.source_digest = files_digest(functions)
        self.rollouts(0, [Task("")])  # The rule checks its options.

    def _check_roles(self) -> None:
        default, named = roles_of(self._config)
        for name, role in {"role": default, **named}.items():
            if role.trained and role.temperature == 0:
                raise UserError(f"{name!r} is trained, so its temperature must be above zero.")
            if role.trained and self._config.rollout.overlong_buffer > role.max_tokens:
                raise UserError(f"rollout.overlong_buffer is more than the max_tokens of {name!r}.")
            if role.trained and role.top_k == 1:
                raise UserError(f"{name!r} is trained, so its top_k cannot be 1.")
        if "judge" in self.needs and named.get(JUDGE, default).trained:
            raise UserError(f"Credit by a judge needs roles.{JUDGE}.weights: frozen or endpoint.")

    def rollouts(self, step: int, tasks: Sequence[Task], refill: int = 0) -> list[Rollout]:
        config, section = self._config, self._config.branching
        rng = np.random.default_rng([config.seed, step, _BRANCHING, *[refill] * bool(refill)])
        choice = branching.Branching(
            section.group, rng, section.roles, section.probabilities, section.factors
        )
        return [
            Rollout(task, (config.seed, step, index, number), plan, self._annotators_of)
            for index, task in enumerate(tasks, refill * len(tasks))
            for number, plan in enumerate(self._branch(choice))
        ]

    def batch(self, step: int, trees: Sequence[Tree], own: frozenset[int] | None = None) -> Batch:
        config = self._config
        rng = np.random.default_rng([config.seed, step, _CREDIT])
        trees = list(map(_without_idle_episodes, trees))
        if config.credit.shuffle:
            trees = assignment.with_shuffled_rewards(trees, rng)
        return Batch(trees, rng, config.branching.group, config.credit.advantage, own=own)

    def credit(self, batch: Batch, share: Share | None = None) -> dict[Call, Credit]:
        """A rule that reads whole trees runs on each host's own, and its numbers are shared."""

        @cache
        def everywhere(rule: CreditRule, reach: str) -> CreditRule:
            return (
                partial(credit_in_parts, rule, share)
                if share and reach == "tree" and batch.own is not None
                else rule
            )

        def rule_of(role: str) -> CreditRule:
            return everywhere((bound := self.rule_of(role)).credit, bound.reach)

        return assignment.assign_credit(batch, rule_of)

    def loss_table(self, batch: Batch, credits: Mapping[Call, Credit]) -> list[Target]:
        loss = self._config.loss
        return loss_table(
            batch.trees,
            credits,
            average=loss.average,
            kl={role: self._kl(role) for role in {call.role for call in credits}},
            entropy=loss.entropy,
            drop_flat=loss.drop_flat,
            keep_all=loss.rule not in objectives.RULES,
        )

    def students(self) -> set[str]:
        """The keys of the models whose tokens a teacher scores."""
        default, named = roles_of(self._config)
        anchored = self._config.loss.anchor == TEACHER
        return {
            model_of(role.weights)
            for name, role in {"": default, **named}.items()
            if role.trained
            and (TEACHER in self.rule_of(name).needs or (anchored and self._kl(name)))
        }

    def rule_of(self, role: str) -> BoundRule:
        return self._role_rules.get(role, self._rule)

    def _annotators_of(self, role: str) -> list[Annotator]:
        return self.rule_of(role).annotators

    def _kl(self, role: str | None) -> float:
        return self._config.roles.to_dict().get(role, {}).get("kl", self._config.loss.kl)


def _without_idle_episodes(tree: Tree) -> Tree:
    """Returns the tree with each episode that made no model call marked as excluded.

    An episode with no call says nothing of the policy, so it is excluded from every baseline.
    """
    if all(episode.calls for episode in tree.episodes):
        return tree
    episodes = [e if e.calls else replace(e, status="excluded") for e in tree.episodes]
    return Tree(tree.task, episodes)
