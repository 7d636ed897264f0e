"""Faults that would otherwise show only as a worse score."""

from collections.abc import Sequence

from ml_collections import ConfigDict

from jaxagents.rollout.judging import JUDGE
from jaxagents.support.progress import say
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Tree


def refuse_outages(trees: Sequence[Tree], limit: float) -> None:
    """Stops a run whose tools or reward fail so often that the rest is a biased sample."""
    episodes = [episode for tree in trees for episode in tree.episodes]
    causes = [episode.error for episode in episodes if episode.status == "excluded"]
    if len(causes) == len(episodes) or len(causes) > limit * len(episodes):
        raise UserError(
            f"{len(causes)} of {len(episodes)} episodes were lost to a failing tool or reward "
            f"(rollout.max_excluded is {limit}). The commonest cause: "
            f"{max(causes, key=causes.count)}"
        )


class Warnings:
    """Says each thing once."""

    def __init__(self, config: ConfigDict) -> None:
        self._named = {*config.roles, *config.branching.roles} - {JUDGE}
        self._called: set[str] = set()
        self._said: set[str] = set()

    def check(self, trees: Sequence[Tree]) -> None:
        episodes = [episode for tree in trees for episode in tree.episodes]
        for episode in episodes:
            if episode.error:
                # Details such as a length or a value follow the first words.
                kind = " ".join(episode.error.split()[:3])
                self._once(kind, f"An episode ended as {episode.status}: {episode.error}")
        self._called |= {call.role for episode in episodes for call in episode.calls}
        rewarded = {key for e in episodes for key in e.reward.local if isinstance(key, str)}
        for role in sorted((self._named | rewarded) - self._called):
            called = sorted(self._called)
            self._once(role, f"The config or reward names {role!r}, but the team called {called}.")

    def _once(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            say(f"Warning: {message}")
