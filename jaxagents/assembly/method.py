"""A config's method: the rules that say where a tree forks, and who gets the credit."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxagents.config.functions import resolve, with_options
from jaxagents.config.overrides import holds_function
from jaxagents.config.roles import TEACHER, roles_of
from jaxagents.config.source import files_digest
from jaxagents.credit import assignment
from jaxagents.credit.rules import Batch, Credit, CreditRule, declaration_of
from jaxagents.credit.table import Target, loss_table
from jaxagents.learning import objectives
from jaxagents.learning.optimizer import Optimizer
from jaxagents.rollout import branching
from jaxagents.rollout.counterfactual import outcome_without
from jaxagents.rollout.judging import JUDGE, RUBRIC, grade_trajectories
from jaxagents.rollout.runner import Annotator, Rollout
from jaxagents.types.errors import UserError, unknown
from jaxagents.types.tree import Call, Task, Tree

_BRANCHING, _CREDIT = 1, 2  # These name separate random streams.


class BoundRule:
    """Holds a credit rule with its options.

    Attributes:
        credit: The rule, as a function of a batch alone.
        declared: What it has declared with `needs`.
        annotators: What must run after each episode, to give it a judge's grades or replays.
    """

    def __init__(self, key: str, name: Any, options_key: str, options: dict[str, Any]) -> None:
        function = resolve(key, name, assignment.RULES)
        self.credit: CreditRule = with_options(function, options, options_key)
        self.declared = declaration_of(function)
        self.annotators: list[Annotator] = []
        parameters = inspect.signature(self.credit).parameters.values()
        keywords = {p.name: p.default for p in parameters if p.default is not p.empty}
        if "judge" in self.declared.needs:
            rubric = keywords.get("rubric", RUBRIC)
            if not -1 < rubric.find("{given}") < rubric.find("{reply}"):
                raise UserError(f"{options_key}.rubric needs {{given}}, and after it {{reply}}.")
            self.annotators.append(partial(grade_trajectories, rubric=rubric))
        if "counterfactual" in self.declared.needs:
            if (stand_in := keywords.get("replace", "sample")) not in ("sample", "noop"):
                raise unknown(f"{options_key}.replace", stand_in, ("sample", "noop"))
            per = "scope" if keywords.get("per") == "scope" else "episode"
            self.annotators.append(partial(outcome_without, replace=stand_in, per=per))


class Method:
    """Plans a step's trees, and turns them into credit and a loss table, as a config says.

    Attributes:
        rules: `credit.rule`, and then the rules that roles have of their own.
        needs: What credit and the KL term need, of `start`, `teacher`, `critic`, `judge` and
            `counterfactual`.
        reads: Those needs, and all else that any of the config's rules reads. That may be
            `outcomes`, `local_rewards`, `estimator`, `probabilities`, `factors`, or the name of a
            key of `loss` or `optimizer`, such as `dual_clip`.
        source_digest: A digest of the files that define the rules.
    """

    def __init__(self, config: ConfigDict) -> None:
        self._config = config
        branch = resolve("branching.rule", config.branching.rule, branching.RULES)
        self._branch = with_options(branch, config.branching.options.to_dict(), "branching.options")
        common = config.credit.options.to_dict()
        self._rule = BoundRule("credit.rule", config.credit.rule, "credit.options", common)
        self._role_rules = {
            name: BoundRule(
                f"roles.{name}.credit",
                role.get("credit") or config.credit.rule,
                f"roles.{name}.credit_options",
                ({} if role.get("credit") else common) | role.get("credit_options", {}),
            )
            for name, role in config.roles.to_dict().items()
            if role.get("credit") or role.get("credit_options")
        }
        self.rules = (self._rule, *self._role_rules.values())
        self.needs = {need for rule in self.rules for need in rule.declared.needs}
        if any(map(self._kl, ["", *config.roles])):
            self.needs.add(config.loss.anchor)
        self._check_roles()
        objective = objectives.Objective.of(config.loss)
        self.reads = {
            *self.needs,
            *(name for rule in self.rules for name in rule.declared.reads),
            *getattr(branch, "reads", ("probabilities", "factors")),
            *objective.options,
            *Optimizer.of(config.optimizer).reads,
        }
        functions = [self._branch, *(rule.credit for rule in self.rules), objective.function]
        if holds_function("data.weights", config.data.weights):
            functions.append(resolve("data.weights", config.data.weights))
        self.source_digest = files_digest(functions)
        self.rollouts(0, [Task("")])  # The branching rule checks its options when it is called.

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
        """Returns the trees that the branching rule plans for these tasks, each with its key."""
        seed, section = self._config.seed, self._config.branching
        rng = np.random.default_rng([seed, step, _BRANCHING, *([refill] if refill else [])])
        settings = branching.Branching(
            section.group, rng, section.roles, section.probabilities, section.factors
        )
        return [
            Rollout(task, (seed, step, index, number), plan, self._annotators_of)
            for index, task in enumerate(tasks, refill * len(tasks))
            for number, plan in enumerate(self._branch(settings))
        ]

    def batch(self, step: int, trees: Sequence[Tree]) -> Batch:
        """Returns a step's scored trees as credit rules take them, with no annotations yet."""
        config = self._config
        rng = np.random.default_rng([config.seed, step, _CREDIT])
        trees = list(map(_without_idle_episodes, trees))
        if config.credit.shuffle:
            trees = assignment.with_shuffled_rewards(trees, rng)
        return Batch(trees, rng, config.branching.group, config.credit.advantage)

    def credit(self, batch: Batch) -> dict[Call, Credit]:
        """Applies each role's rule. One whose reach is a tree sees only this host's trees."""

        def apply(rule: BoundRule, view: Batch) -> Any:
            return rule.credit(view.local_part() if rule.declared.reach == "tree" else view)

        applied = {rule: partial(apply, rule) for rule in self.rules}
        return assignment.assign_credit(batch, lambda role: applied[self.rule_of(role)])

    def loss_table(self, batch: Batch, credits: Mapping[Call, Credit]) -> list[Target]:
        """Returns the target of each call that adds to the loss, over all hosts."""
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
        """Returns the keys of the models whose tokens a teacher scores."""
        default, named = roles_of(self._config)
        is_reference = self._config.loss.anchor == TEACHER
        return {
            role.weights.model
            for name, role in {"": default, **named}.items()
            if role.trained
            and (TEACHER in self.rule_of(name).declared.needs or (is_reference and self._kl(name)))
        }

    def rule_of(self, role: str) -> BoundRule:
        """Returns the rule that gives a role its credit."""
        return self._role_rules.get(role, self._rule)

    def _annotators_of(self, role: str) -> list[Annotator]:
        return self.rule_of(role).annotators

    def _kl(self, role: str) -> float:
        return self._config.roles.to_dict().get(role, {}).get("kl", self._config.loss.kl)


def _without_idle_episodes(tree: Tree) -> Tree:
    """Returns the tree with each episode that made no model call marked as excluded.

    An episode with no call says nothing of the policy, so it is excluded from every baseline.
    """
    if all(episode.calls for episode in tree.episodes):
        return tree
    episodes = [e if e.calls else replace(e, status="excluded") for e in tree.episodes]
    return replace(tree, episodes=episodes)
