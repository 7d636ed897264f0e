"""Defines the branching rules, which plan where a task's tree forks. Team code never does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from jaxagents.types.errors import UserError


@dataclass(frozen=True)
class Fork:
    """A Fork samples one call several times. The episode goes on from each sample.

    Parallel calls that both match a fork branch together, so they do not multiply the episodes.
    A `sibling` picks one of them.

    Attributes:
        width: How many samples the call gets.
        role: The role whose call forks. None stands for every trained call that depends on no
            other trained call.
        turn: With a `role`, how many of its calls lie on the way to the one that forks.
        sibling: With a `role`, forks only one of its parallel calls or sub-agents: the one with
            this index. It counts round, so that any number picks one of however many there are.
            `turn` then counts that sibling's own calls.

    Example:
        Fork(4)  # Four samples of the first trained call.
        Fork(2, role="player", turn=2)  # Two samples of the player's third call.
        Fork(4, role="worker", sibling=1)  # Four samples of the second worker's first call.
    """

    width: int
    role: str | None = None
    turn: int = 0
    sibling: int | None = None


@dataclass(frozen=True)
class Plan:
    """A Plan says where one tree forks. A branching rule returns a plan for each tree of a task.

    Attributes:
        forks: The tree's `Fork`s. A fork that depends on another happens in each of that one's
            branches. With none, the tree has a single episode.
        train_forks_only: Whether only the calls at a fork are trained. The other calls then only
            lead to an outcome.
        best_of: In place of `forks`, how many candidates each turn of a trained role gets. Each is
            played to the end, and the next turn follows the best.
        independent: In place of `forks`, how many episodes to run that share nothing at all.
        least_sure: In place of `forks`, the widths of forks that are placed once one episode has
            ended. The first is at its trained call with the highest mean entropy for a token, the
            second at the next highest, and so on. A branch does not fork again.

    Example:
        Plan((Fork(4, "planner"), Fork(2, "writer")))  # 4 plans with 2 texts each: 8 episodes.
    """

    forks: tuple[Fork, ...] = ()
    train_forks_only: bool = False
    best_of: int = 0
    independent: int = 0
    least_sure: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if sum(map(bool, (self.forks, self.best_of, self.independent, self.least_sure))) > 1:
            raise UserError("A Plan takes only one of forks, best_of, independent and least_sure.")
        if self.least_sure and self.train_forks_only:
            raise UserError("A Plan with least_sure trains every call, so not train_forks_only.")


@dataclass(frozen=True)
class Branching:
    """Branching is what a branching rule takes: the config's `branching` section, and a generator.

    A rule is called once for each task, and returns a list of `Plan`s. Set it as `branching.rule`,
    and its keyword arguments as `branching.options`.

    Attributes:
        group: How many samples a fork should have.
        rng: A NumPy generator that is seeded from the run and the step. A rule that draws only
            from it repeats exactly.
        roles: The team's roles in calling order, if the config lists them.
        probabilities: For each of `roles`, the chance that the rule `rr` forks there.
        factors: For each of `roles` after the first, the width of its fork in the rule `fof_os`.

    Example:
        def fork_at_a_random_turn(branching, *, turns=3):
            turn = int(branching.rng.integers(turns))
            return [Plan((Fork(branching.group, "player", turn),))]
    """

    group: int
    rng: np.random.Generator
    roles: Sequence[str] = ()
    probabilities: Sequence[float] = ()
    factors: Sequence[int] = ()


BranchingRule = Callable[[Branching], Sequence[Plan]]
"""A branching rule returns a plan for each tree to roll out on one task."""


def reads(*fields: str) -> Callable[[BranchingRule], BranchingRule]:
    """Declares which of `probabilities` and `factors` a rule reads, as the set `rule.reads`.

    A run can then name a setting that its rule would ignore.
    """

    def mark(rule: BranchingRule) -> BranchingRule:
        vars(rule)["reads"] = frozenset(fields)
        return rule

    return mark


@reads()
def fork_on_first(branching: Branching) -> list[Plan]:
    """Forks once: at the first of `roles`, or with none at the first trained call (FoF)."""
    first_role = branching.roles[0] if branching.roles else None
    return [Plan((Fork(branching.group, first_role),))]


@reads("factors")
def oversampled(branching: Branching) -> list[Plan]:
    """Forks at the first trained call, and again at each later role by its factor (FoF os)."""
    later = _roles(branching)[1:]
    if len(branching.factors) != len(later) or any(factor < 1 for factor in branching.factors):
        raise UserError(f"branching.factors needs a positive factor for each of {list(later)}.")
    return [Plan((Fork(branching.group), *map(Fork, branching.factors, later)))]


@reads()
def tree_for_each_role(branching: Branching) -> list[Plan]:
    """Plans a tree for each role, which forks there and trains only the forked calls (IS)."""
    forks = [Fork(branching.group, role) for role in _roles(branching)]
    return [Plan((fork,), train_forks_only=True) for fork in forks]


@reads("probabilities")
def round_robin(branching: Branching) -> list[Plan]:
    """Forks once, at a role that is drawn for each task (RR)."""
    roles = _roles(branching)
    odds = np.asarray(branching.probabilities, float)
    if len(odds) != len(roles) or odds.min() < 0 or not np.isclose(odds.sum(), 1):
        raise UserError(f"branching.probabilities needs one for each of {list(roles)}, with sum 1.")
    role = roles[branching.rng.choice(len(roles), p=odds / odds.sum())]
    return [Plan((Fork(branching.group, role),))]


@reads()
def turnwise(branching: Branching) -> list[Plan]:
    """Gives each turn a group of candidates, and trains only those (AT-GRPO, arXiv 2510.11062)."""
    return [Plan(train_forks_only=True, best_of=branching.group)]


@reads()
def independent(branching: Branching) -> list[Plan]:
    """Runs a group of separate episodes, for an environment that cannot be seeded or copied."""
    return [Plan(independent=branching.group)]


@reads()
def entropy(branching: Branching, *, forks: int = 2) -> list[Plan]:
    """Plays one episode, and then forks at the `forks` calls where the policy was least sure."""
    if not isinstance(forks, int) or forks < 1:
        raise UserError(f"branching.options.forks must be a whole number above 0, not {forks!r}.")
    return [Plan(least_sure=(branching.group,) * forks)]


def _roles(branching: Branching) -> Sequence[str]:
    if not branching.roles:
        raise UserError("This branching rule needs branching.roles: the roles in calling order.")
    return branching.roles


RULES: dict[str, BranchingRule] = {
    "fof": fork_on_first,
    "fof_os": oversampled,
    "is": tree_for_each_role,
    "rr": round_robin,
    "turnwise": turnwise,
    "independent": independent,
    "entropy": entropy,
}
