"""Branching rules: where a task's rollouts fork. Team code never mentions forks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from jaxagents.types.errors import UserError


@dataclass(frozen=True)
class Fork:
    """Samples a call `width` times. Parallel calls that both match branch together."""

    width: int
    role: str | None = None
    """None stands for every trained call that depends on no other trained call."""
    turn: int = 0
    """How many calls of `role` lie on the way to this one."""


@dataclass(frozen=True)
class Plan:
    """The forks of one tree."""

    forks: tuple[Fork, ...] = ()
    train_forks_only: bool = False
    best_of: int = 0
    """In place of `forks`: each turn has so many candidates, and the next follows the best."""


@dataclass(frozen=True)
class Branching:
    """What a rule decides from: the `branching` section of the config, and a generator."""

    group: int
    rng: np.random.Generator
    roles: Sequence[str] = ()
    probabilities: Sequence[float] = ()
    factors: Sequence[int] = ()


BranchingRule = Callable[[Branching], Sequence[Plan]]
"""Gives a plan for each tree to roll out on one task."""


def fork_on_first(branching: Branching) -> list[Plan]:
    """FoF: a group of samples at the first role, or else at the first trained call."""
    return [Plan((Fork(branching.group, next(iter(branching.roles), None)),))]


def oversampled(branching: Branching) -> list[Plan]:
    """FoF (os): FoF in which each later role branches too, by its factor."""
    later = _roles(branching)[1:]
    if len(branching.factors) != len(later) or any(factor < 1 for factor in branching.factors):
        raise UserError(f"branching.factors needs a positive factor for each of {list(later)}.")
    return [Plan((Fork(branching.group), *map(Fork, branching.factors, later)))]


def independent(branching: Branching) -> list[Plan]:
    """IS: a tree for each role, which forks at that role and trains only the forked calls."""
    forks = [Fork(branching.group, role) for role in _roles(branching)]
    return [Plan((fork,), train_forks_only=True) for fork in forks]


def round_robin(branching: Branching) -> list[Plan]:
    """RR: one fork, at a role drawn for each task."""
    roles, odds = _roles(branching), np.asarray(branching.probabilities, float)
    if len(odds) != len(roles) or odds.min() < 0 or not np.isclose(odds.sum(), 1):
        raise UserError(f"branching.probabilities needs one for each of {list(roles)}, with sum 1.")
    role = roles[branching.rng.choice(len(roles), p=odds / odds.sum())]
    return [Plan((Fork(branching.group, role),))]


def turnwise(branching: Branching) -> list[Plan]:
    """AT-GRPO's tree sampling (arXiv 2510.11062). Only the candidates are trained."""
    return [Plan(train_forks_only=True, best_of=branching.group)]


def _roles(branching: Branching) -> Sequence[str]:
    if not branching.roles:
        raise UserError("This branching rule needs branching.roles: the roles in calling order.")
    return branching.roles


RULES: dict[str, BranchingRule] = {
    "fof": fork_on_first,
    "fof_os": oversampled,
    "is": independent,
    "rr": round_robin,
    "turnwise": turnwise,
}
