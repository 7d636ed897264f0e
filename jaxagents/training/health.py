"""Stops a run that cannot learn, or that does not do what its config says, with the cause."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict

from jaxagents.config.unused import misspelt, unused_by_roles
from jaxagents.credit.rules import Batch, Credit
from jaxagents.rollout.judging import JUDGE
from jaxagents.support.progress import say
from jaxagents.training.team_spec import TeamSpec
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Call, Episode, Tree

_PATIENCE = 3
"""Steps running in which every episode may fail or come back empty."""
_PATIENCE_FOR_A_FORK = 10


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


class Health:
    def __init__(self, config: ConfigDict, team: TeamSpec) -> None:
        self._config, self._team = config, team
        self._called: set[str] = set()
        self._said: set[str] = set()
        self._steps = self._stuck = self._largest_group = 0

    def check_episodes(self, trees: Sequence[Tree]) -> None:
        """Shows each kind of error once, and refuses a misspelt role."""
        episodes = [episode for tree in trees for episode in tree.episodes]
        for episode in episodes:
            if episode.error:
                # Details such as a length or a value follow the first words.
                kind = " ".join(episode.error.split()[:3])
                self._once(kind, f"An episode ended as {episode.status}: {episode.error}")
        self._called |= {call.role for episode in episodes for call in episode.calls}
        rewarded = {key for e in episodes for key in e.reward.local if isinstance(key, str)}
        named = {*self._config.roles, *self._config.branching.roles, *rewarded}
        for role in sorted(named - self._called - self._team.strings - {JUDGE}):
            if meant := misspelt(role, self._called):
                raise UserError(
                    f"The config or reward names the role {role!r}, which the team never calls. "
                    f"Did you mean {meant!r}?"
                )
            self._once(
                role, f"The team has not called {role!r} so far, only {sorted(self._called)}."
            )

    def check_step(
        self, trees: Sequence[Tree], batch: Batch, credits: Mapping[Call, Credit]
    ) -> None:
        config, episodes = self._config, [episode for tree in trees for episode in tree.scored]
        self._steps += 1
        cause = _why_stuck(episodes)
        self._stuck = self._stuck + 1 if cause else 0
        # Training cannot shorten a prompt that overflows before any reply.
        hopeless = all(e.error.startswith("PromptOverflow") and not e.calls for e in episodes)
        if cause and (
            self._stuck >= min(_PATIENCE, config.steps) or (hopeless and self._steps == 1)
        ):
            raise UserError(f"The run cannot learn: {cause}")
        self._largest_group = max(self._largest_group, *batch.group_sizes, 0)
        learns = any(np.any(credit.advantage) for credit in credits.values())
        due = config.branching.group == 1 or self._steps >= min(_PATIENCE_FOR_A_FORK, config.steps)
        if self._largest_group == 1 and due and not (learns or cause):
            raise UserError(
                "The run cannot learn: its credit rule compares within groups, and no group has "
                f"two members. branching.group is {config.branching.group}; it must be 2 or more, "
                "and the team must reach the fork."
            )
        trained = {call.role for call in batch.calls}
        for why in unused_by_roles(config.to_dict(), trained).values() if self._steps == 1 else ():
            raise UserError(why)

    def _once(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            say(message)


def _why_stuck(episodes: Sequence[Episode]) -> str:
    """Empty if some episode gave a reply, or if the rewards tell the empty ones apart."""
    finished = [episode for episode in episodes if episode.status == "done"]
    if not finished:
        errors = Counter(episode.error for episode in episodes)
        overflows = [error for error in errors if error.startswith("PromptOverflow")]
        if len(overflows) == len(errors):
            longest = max(overflows, key=lambda error: int(re.findall(r"\d+", error)[0]))
            return f"every episode fails. {longest.partition(': ')[2]}"
        return f"every episode fails. The commonest cause: {errors.most_common(1)[0][0]}"
    if not all(map(_is_empty, finished)) or len({e.reward.outcome for e in finished}) > 1:
        return ""
    silent = [call for episode in finished for call in episode.calls if not call.reply.text]
    if cut := [call for call in silent if call.reply.cut]:
        return (
            f"every episode comes back empty, as {cut[0].role!r} runs out of tokens before it "
            "replies. Raise role.max_tokens, or turn thinking off with role.template_args."
        )
    return "every episode comes back empty. Check the prompts, the stop strings and role.chat."


def _is_empty(episode: Episode) -> bool:
    if episode.result is None:
        return not any(call.reply.text for call in episode.calls)
    return not str(episode.result).strip()
