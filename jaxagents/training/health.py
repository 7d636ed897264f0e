"""Stops a run that cannot learn, or that does not do what its config says, and names the cause."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxagents.assembly.episode_checks import EpisodeChecks
from jaxagents.assembly.setup import Setup
from jaxagents.config.roles import roles_of
from jaxagents.config.unused import unused_credit_rule
from jaxagents.credit.rules import Batch, Credit, local_total
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Call, Episode, Tree

_PATIENCE = 3
"""For so many steps in a row, every episode may fail or come back empty."""
_LONG_PATIENCE = 10
"""Within so many steps, a fork, a trained role or a local reward must have come up."""
_TELLING_TASKS = 4
"""With fewer tasks in a step, all may be too long by chance."""


class Health:
    """Watches a trainer's steps, and raises `UserError` once a fault has lasted.

    Attributes:
        episodes: Checks each step's episodes, as an evaluation's are checked.
    """

    def __init__(self, setup: Setup) -> None:
        self._config, self._method = setup.config, setup.method
        self.episodes = EpisodeChecks(setup.config, setup.team)
        self._steps_in_a_row = Counter[str]()
        self._steps = 0
        self._largest_group = 0
        self._had_signal = False

    def _in_a_row(self, fault: str, holds: Any) -> int:
        """Notes whether a fault holds in this step, and returns for how many steps it has."""
        self._steps_in_a_row[fault] = self._steps_in_a_row[fault] + 1 if holds else 0
        return self._steps_in_a_row[fault]

    def _has_lasted(self, fault: str, holds: Any) -> bool:
        return self._in_a_row(fault, holds) >= max(min(_PATIENCE, self._config.steps), 1)

    def check_credit(
        self,
        trees: Sequence[Tree],
        batch: Batch,
        credits: Mapping[Call, Credit],
        group_sizes: Sequence[int],
    ) -> None:
        """Checks a step before its update. `group_sizes` are those that its rules compared."""
        config, episodes = self._config, [episode for tree in trees for episode in tree.scored]
        self._steps += 1
        stuck = _why_stuck(episodes)
        # Training cannot shorten a prompt that overflows before any reply.
        overflow = all(e.error.startswith("PromptOverflow") and not e.calls for e in episodes)
        is_hopeless = overflow and self._steps == 1 and len(trees) >= _TELLING_TASKS
        # Random rewards can drive a policy to silence. That is a control's result, not a fault.
        has_drifted = config.credit.shuffle and any(e.status == "done" for e in episodes)
        if self._has_lasted("stuck", stuck and not has_drifted) or is_hopeless:
            raise UserError(f"The run cannot learn: {stuck}")
        if not stuck:
            self._refuse_silence(episodes, batch)
        self._largest_group = max(self._largest_group, *group_sizes, 0)
        learns = any(np.any(credit.advantage) for credit in credits.values())
        is_late = self._steps >= min(_LONG_PATIENCE, config.steps)
        is_due = is_late or config.branching.group == 1
        if self._largest_group == 1 and is_due and not (learns or stuck):
            raise UserError(
                "The run cannot learn: its credit rule compares within groups, and no group has "
                f"two members. branching.group is {config.branching.group}; it must be 2 or more, "
                "and the team must reach the fork."
            )
        idle = stuck or self._why_idle(batch, credits)
        self._had_signal |= learns or not idle
        if is_late and not (self._had_signal or stuck):
            raise UserError(f"The run cannot learn: {idle}")
        trained = {call.role for call in batch.calls}
        if self._steps == 1 and (reason := unused_credit_rule(config.to_dict(), trained)):
            raise UserError(reason)

    def _refuse_silence(self, episodes: Sequence[Episode], batch: Batch) -> None:
        """Stops a team that finishes its episodes without the model, or without a trained role."""
        advice = "If its client or framework caches replies, turn that off."
        if self._has_lasted("no call", not any(episode.calls for episode in episodes)):
            raise UserError(f"The run cannot learn: the team answers with no model call. {advice}")
        if (
            self._in_a_row("no trained call", not batch.calls) >= _LONG_PATIENCE
            and self._had_signal
        ):
            problem = f"The team has called no trained role for {_LONG_PATIENCE} steps. {advice}"
            if not any(role.trained for role in roles_of(self._config)[1].values()):
                raise UserError(f"{problem} If it calls one rarely, set roles.NAME.weights=policy.")
            self.episodes.say_once(problem, problem)

    def check_update(self, metrics: Mapping[str, Any]) -> None:
        """Stops a run whose gradient stays infinite or NaN."""
        if self._has_lasted("not finite", metrics["non_finite_updates"]):
            raise UserError(
                "The run cannot learn: its gradient is not finite. Lower optimizer.learning_rate, "
                "or check the scale of the rewards."
            )

    def _why_idle(self, batch: Batch, credits: Mapping[Call, Credit]) -> str:
        """Returns why the step's credit could teach nothing even if its rewards differed, if so."""
        called = self.episodes.called
        if not batch.calls:
            named = roles_of(self._config)[1].items()
            if any(role.trained and name not in called for name, role in named):
                return ""  # It may be called rarely.
            return (
                f"the team calls only {sorted(called)}, and none of them is trained. If it "
                "calls a trained role rarely, set roles.NAME.weights=policy."
            )
        if not credits:
            return "its credit rule gives credit to no call. Set credit.rule."
        rules = (self._method.rule_of(call.role).declared for call in batch.calls)
        reads_more = any(rule.needs or "outcomes" in rule.reads for rule in rules)
        if not (reads_more or any(e.reward.local for tree in batch.trees for e in tree.scored)):
            return "its credit rule reads only local rewards, and the reward sets no Reward.local."
        return ""


def _why_stuck(episodes: Sequence[Episode]) -> str:
    """Returns why no episode gave a reply. If rewards tell empty ones apart, none is stuck."""
    finished = [episode for episode in episodes if episode.status == "done"]
    if not finished:
        errors = Counter(episode.error for episode in episodes)
        overflows = [error for error in errors if error.startswith("PromptOverflow")]
        if len(overflows) == len(errors):
            longest = max(overflows, key=lambda error: int(re.findall(r"\d+", error)[0]))
            return f"every episode fails. {longest.partition(': ')[2]}"
        return f"every episode fails. The commonest cause: {errors.most_common(1)[0][0]}"
    earned = {(e.reward.outcome, local_total(e, e.calls)) for e in finished}
    if not all(map(_is_empty, finished)) or len(earned) > 1:
        return ""
    silent = [call for episode in finished for call in episode.calls if not call.reply.text]
    if cut := [call for call in silent if call.reply.cut]:
        return (
            f"every episode comes back empty, as {cut[0].role!r} runs out of tokens before it "
            "replies. Raise role.max_tokens, or turn thinking off with role.template_args."
        )
    return "every episode comes back empty. Check the prompts, the stop strings and role.chat."


def _is_empty(episode: Episode) -> bool:
    """Returns whether the model said nothing, even if the team wrapped that in text of its own."""
    if episode.calls and not any(c.reply.text.strip() or c.reply.calls for c in episode.calls):
        return True
    return not episode.calls if episode.result is None else not str(episode.result).strip()
