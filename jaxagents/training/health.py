"""Stops a run that cannot learn, or that does not do what its config says, with the cause."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxagents.config.roles import roles_of
from jaxagents.config.unused import misspelt, unused_by_roles
from jaxagents.credit.rules import Batch, Credit, local_total
from jaxagents.rollout.judging import JUDGE
from jaxagents.support.progress import say
from jaxagents.training.team_spec import TeamSpec
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Call, Episode, Tree

_PATIENCE = 3
"""Steps running in which every episode may fail or come back empty."""
_LONG_PATIENCE = 10
"""Steps in which a fork, a trained role or a local reward must have come up."""
_TELLING_TASKS = 4
"""With fewer in a step, all may be too long by chance."""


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
        self._steps = self._stuck = self._diverged = self._largest_group = 0
        self._without_calls = self._without_trained_calls = 0
        self._had_signal = False

    def check_episodes(self, trees: Sequence[Tree]) -> None:
        """Shows each kind of error once, and refuses a misspelt role."""
        episodes = [episode for tree in trees for episode in tree.episodes]
        for episode in episodes:
            if episode.error:
                # Details such as a length or a value follow the first words.
                kind = " ".join(episode.error.split()[:3])
                self._once(kind, f"An episode ended as {episode.status}: {episode.error}")
        self._called |= {call.role for episode in episodes for call in episode.calls}
        rewarded = {
            key
            for e in episodes
            for key in (*e.reward.local, *e.reward.outcomes)
            if isinstance(key, str)
        }
        named = {*self._config.roles, *self._config.branching.roles}
        team = self._team
        for role in sorted((named | rewarded) - self._called - {JUDGE}):
            meant = misspelt(role, self._called, team.strings)
            # The code may call it rarely. The reward's own word for it proves nothing.
            spelt = role in team.strings or (role not in rewarded and role in team.reward_strings)
            if meant and not spelt:
                raise UserError(
                    f"The config or reward names the role {role!r}, which the team never calls. "
                    f"Did you mean {meant!r}?"
                )
            if meant or not spelt:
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
        hopeless = len(trees) >= _TELLING_TASKS and all(
            e.error.startswith("PromptOverflow") and not e.calls for e in episodes
        )
        if cause and (
            self._stuck >= min(_PATIENCE, config.steps) or (hopeless and self._steps == 1)
        ):
            raise UserError(f"The run cannot learn: {cause}")
        if not cause:
            self._refuse_silence(episodes, batch)
        self._largest_group = max(self._largest_group, *batch.group_sizes, 0)
        learns = any(np.any(credit.advantage) for credit in credits.values())
        due = config.branching.group == 1 or self._steps >= min(_LONG_PATIENCE, config.steps)
        if self._largest_group == 1 and due and not (learns or cause):
            raise UserError(
                "The run cannot learn: its credit rule compares within groups, and no group has "
                f"two members. branching.group is {config.branching.group}; it must be 2 or more, "
                "and the team must reach the fork."
            )
        idle = cause or self._why_idle(batch, credits)
        self._had_signal |= learns or not idle
        if not (self._had_signal or cause) and self._steps >= min(_LONG_PATIENCE, config.steps):
            raise UserError(f"The run cannot learn: {idle}")
        trained = {call.role for call in batch.calls}
        for why in unused_by_roles(config.to_dict(), trained).values() if self._steps == 1 else ():
            raise UserError(why)

    def _refuse_silence(self, episodes: Sequence[Episode], batch: Batch) -> None:
        """Stops a team that finishes its episodes without the model, or without a trained role."""
        config, made_calls = self._config, any(episode.calls for episode in episodes)
        self._without_calls = 0 if made_calls else self._without_calls + 1
        self._without_trained_calls = 0 if batch.calls else self._without_trained_calls + 1
        advice = "If its client or framework caches replies, turn that off."
        if self._without_calls >= min(_PATIENCE, config.steps):
            raise UserError(f"The run cannot learn: the team answers with no model call. {advice}")
        if self._had_signal and self._without_trained_calls >= _LONG_PATIENCE:
            problem = f"The team has called no trained role for {_LONG_PATIENCE} steps. {advice}"
            if not any(role.trained for role in roles_of(config)[1].values()):
                raise UserError(f"{problem} If it calls one rarely, set roles.NAME.weights=policy.")
            self._once(problem, problem)

    def check_update(self, metrics: Mapping[str, Any]) -> None:
        self._diverged = self._diverged + 1 if metrics["non_finite_updates"] else 0
        if self._diverged >= max(min(_PATIENCE, self._config.steps), 1):
            raise UserError(
                "The run cannot learn: its gradient is not finite. Lower optimizer.learning_rate, "
                "or check the scale of the rewards."
            )

    def _why_idle(self, batch: Batch, credits: Mapping[Call, Credit]) -> str:
        """Empty if the step's credit could have taught something, had its rewards differed."""
        config = self._config
        if not batch.calls:
            named = roles_of(config)[1].items()
            if any(role.trained and name not in self._called for name, role in named):
                return ""  # It may be called rarely.
            return (
                f"the team calls only {sorted(self._called)}, and none of them is trained. If it "
                "calls a trained role rarely, set roles.NAME.weights=policy."
            )
        rules = {
            config.roles.get(c.role, {}).get("credit") or config.credit.rule for c in batch.calls
        }
        if not credits:
            return "its credit rule gives credit to no call. Set credit.rule."
        has_local = any(e.reward.local for tree in batch.trees for e in tree.scored)
        if rules <= {"local", "candidates", "none"} and not has_local:
            return "its credit rule reads only local rewards, and the reward sets no Reward.local."
        return ""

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
    if not all(map(_is_empty, finished)) or len(set(map(_earned, finished))) > 1:
        return ""
    silent = [call for episode in finished for call in episode.calls if not call.reply.text]
    if cut := [call for call in silent if call.reply.cut]:
        return (
            f"every episode comes back empty, as {cut[0].role!r} runs out of tokens before it "
            "replies. Raise role.max_tokens, or turn thinking off with role.template_args."
        )
    return "every episode comes back empty. Check the prompts, the stop strings and role.chat."


def _is_empty(episode: Episode) -> bool:
    """A team may wrap its replies in text or a structure of its own."""
    if episode.calls and not any(c.reply.text.strip() or c.reply.calls for c in episode.calls):
        return True
    return not episode.calls if episode.result is None else not str(episode.result).strip()


def _earned(episode: Episode) -> tuple[float, float]:
    return episode.reward.outcome, local_total(episode, episode.calls)
