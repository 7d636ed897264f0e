"""Checks finished episodes, in training and in evaluation, for outages and misspelt roles."""

from collections.abc import Sequence

from ml_collections import ConfigDict

from jaxagents.assembly.team import TeamSpec
from jaxagents.config.source import misspelt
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


class EpisodeChecks:
    """Watches the episodes of one run or evaluation.

    Attributes:
        called: The roles that the team has called so far.
    """

    def __init__(self, config: ConfigDict, team: TeamSpec) -> None:
        self._named = {*config.roles, *config.branching.roles}
        self._team = team
        self._said: set[str] = set()
        self.called: set[str] = set()

    def check(self, trees: Sequence[Tree]) -> None:
        """Shows each kind of error once, and refuses a misspelt role."""
        team, rewarded = self._team, set()
        for episode in (episode for tree in trees for episode in tree.episodes):
            if episode.error:
                # Details such as a length or a value follow the first words.
                kind = " ".join(episode.error.split()[:3])
                self.say_once(kind, f"An episode ended as {episode.status}: {episode.error}")
            self.called |= {call.role for call in episode.calls}
            keys = (*episode.reward.local, *episode.reward.outcomes)
            rewarded |= {key for key in keys if isinstance(key, str)}
        for role in sorted((self._named | rewarded) - self.called - {JUDGE}):
            meant = misspelt(role, self.called, team.strings)
            # The code may call it rarely. The reward's own word for it proves nothing.
            spelt = role in team.strings or (role not in rewarded and role in team.reward_strings)
            if meant and not spelt:
                raise UserError(
                    f"The config or reward names the role {role!r}, which the team never calls. "
                    f"Did you mean {meant!r}?"
                )
            if meant or not spelt:
                called = sorted(self.called)
                self.say_once(role, f"The team has not called {role!r} so far, only {called}.")

    def say_once(self, kind: str, message: str) -> None:
        """Says a message on stderr, unless one of its kind has been said."""
        if kind not in self._said:
            self._said.add(kind)
            say(message)
