"""Finds the calls of an episode at which the policy was least sure, so that a tree forks there."""

from collections.abc import Sequence
from statistics import fmean

from jaxagents.types.tree import Call, Place


def uncertainty(call: Call) -> float:
    """Returns the mean entropy of a reply's tokens, without those that were forced."""
    if not call.allowed:
        return fmean(call.entropies or [0])
    free = [value for value, ids in zip(call.entropies, call.allowed, strict=False) if len(ids) > 1]
    return fmean(free or [0])


class LeastSure:
    """Keeps the least sure trained calls of a tree's first episode, as that episode goes on.

    Which calls fork is known only at its end, when an environment has long moved on. So every call
    that is among the least sure *so far* counts as a candidate, and gets a snapshot. Of n calls in
    random order, about `count * ln(n)` are candidates.

    Attributes:
        calls: The `count` least sure calls so far, from the least sure on.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self.calls: list[Call] = []
        self._candidates_up_to: dict[Call, frozenset[Place]] = {}

    def add(self, call: Call, is_of_first_episode: bool) -> None:
        """Takes note of a new call of the tree."""
        candidates = self.candidates_before(call.parents)
        if is_of_first_episode and call.trained and uncertainty(call) > 0:
            ranked = sorted([*self.calls, call], key=lambda c: (-uncertainty(c), c.place))
            self.calls = ranked[: self._count]
            if call in self.calls:
                candidates |= {call.place}
        self._candidates_up_to[call] = candidates

    def candidates_before(self, parents: Sequence[Call]) -> frozenset[Place]:
        """Returns the places of the candidates among these calls and all that they depend on."""
        return frozenset().union(*(self._candidates_up_to.get(call, ()) for call in parents))

    def mark_first_branches(self, calls: Sequence[Call]) -> None:
        """Adds branch 0 of each fork to the first episode's call there, and to all that follow it.

        Those calls were made before the forks were known. `calls` are all of the finished tree's,
        each after its parents.
        """
        for call in calls:
            pairs = {*call.branch, *(pair for parent in call.parents for pair in parent.branch)}
            if call in self.calls:
                pairs.add((self.calls.index(call), 0))
            # A call is known by its identity, so it cannot be replaced with a copy.
            object.__setattr__(call, "branch", tuple(sorted(pairs)))
