"""DAPO's dynamic sampling: a batch keeps only the trees whose episodes earned different rewards."""

from collections.abc import Sequence

from jaxagents.credit.rules import local_total
from jaxagents.types.tree import Episode, Tree


def varied(trees: Sequence[Tree], most: int) -> list[int]:
    """The indices of the first such trees."""
    return [n for n, tree in enumerate(trees) if len(set(map(_earned, tree.scored))) > 1][:most]


def _earned(episode: Episode) -> tuple:
    reward, local = episode.reward, local_total(episode, episode.calls)
    return episode.status, reward.outcome, local, *sorted(reward.outcomes.items())
