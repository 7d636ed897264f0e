"""Runs the team's function once, and scores what it did."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

from jaxagents.rollout.scope import CURRENT, EpisodeState, Scope
from jaxagents.rollout.team import Team
from jaxagents.rollout.tools import ToolError, run_tool
from jaxagents.support.secrets import masked
from jaxagents.types.errors import ActionError, Outage, UserError
from jaxagents.types.tree import Call, Episode, Reward, Task

_RESERVED = (
    *("score", "pass", "calls", "tokens", "gain", "failed", "excluded"),
    *("step", "dataset", "metric", "corpus", "n", "tasks", "samples"),
    *("way", "left_out", "seen", "picks_best", "lowest_reward", "failure_reward", "failed_share"),
    *("sampled", "trimmed", "results"),
)
_SHOWN = 300


class _NotFinite(Exception):
    pass


async def run_episode(state: EpisodeState, task: Task) -> Episode:
    config, episode = state.config, state.episode
    try:
        await _run_team(state, task)
        if config.reward and not state.outages:
            _raise_any(state.caused_outages)
            reward = await _reward(state, task)
            _raise_any(state.caused_outages)
            episode.reward = reward
            if config.overlong[0]:
                episode.reward = _with_overlong_penalties(state, episode.reward)
    except ActionError as error:
        episode.status, episode.error = "failed", f"{type(error).__name__}: {error}"
    except Outage as error:
        state.outages.append(str(error))
    if state.outages:  # These include any that the team caught.
        episode.status, episode.error = "excluded", min(state.outages)
    episode.error = masked(episode.error)
    return episode


def _raise_any(caught: Sequence[Exception]) -> None:
    if caught:
        raise caught[0]


async def _run_team(state: EpisodeState, task: Task) -> None:
    episode, scope, seen = state.episode, Scope(), task.without_gold()
    CURRENT.set(scope)
    error: BaseException | None = None
    try:
        async with asyncio.timeout(None) as limit:
            state.interrupt = lambda: None if limit.expired() else limit.reschedule(0)
            episode.result = await state.config.team(Team(state, seen), seen)
        state.refuse_race(scope)
    except BaseException as raised:
        error = raised
    try:
        if state.session:
            error = state.session.close(error)
        if error and not (state.was_cut_short and isinstance(error, TimeoutError)):
            raise error
    finally:
        await _close(state)
        episode.calls.sort(key=lambda call: call.place)
        episode.tools.sort(key=lambda use: use.place)


async def _close(state: EpisodeState) -> None:
    while state.closers:
        with suppress(ActionError, Outage):
            await state.closers.pop(0)()


async def _reward(state: EpisodeState, task: Task) -> Reward:
    """A reward that cannot score some replies would else leave them out, and so reward them."""
    try:
        return _checked(await _score(state, task))
    except (ToolError, _NotFinite) as error:
        reply = masked(str(state.episode.result))[:_SHOWN]
        raise UserError(
            f"The reward failed on the reply {reply!r}: {masked(str(error))[:_SHOWN]}. If such a "
            "reply should fail, raise jaxagents.ActionError. If the cause is no fault of the "
            "team's, raise jaxagents.Outage."
        ) from error


async def _score(state: EpisodeState, task: Task) -> object:
    config, reward = state.config, state.config.reward
    assert reward is not None
    if not config.reward_takes_team:
        once = partial(run_tool, reward, (state.episode, task), {}, config.tool_timeout)
        return await state.replay.scheduler.outside(state.replay.with_retries("reward", once))
    try:
        team = Team(state.step_aside("reward"), task)
        return await state.without_deadline(reward, state.episode, task, team=team)
    finally:
        await _close(state)


def _is_number(value: Any) -> bool:
    """NumPy's, JAX's and torch's scalars count."""
    return isinstance(value, Real) or (
        getattr(value, "shape", None) == () and not isinstance(value, str)
    )


def _checked(reward: Any) -> Reward:
    if _is_number(reward):
        reward = Reward(reward)
    if not isinstance(reward, Reward):
        raise UserError(f"A reward must be a number or a Reward, not {reward!r}.")
    local = reward.local.items()
    if not all(isinstance(key, Call | str) and isinstance(named, Mapping) for key, named in local):
        raise UserError('Reward.local maps a Call or a role to named values: {"judge": {"x": 1}}.')
    if taken := [name for name in reward.parts if name in _RESERVED or name.endswith("_se")]:
        raise UserError(f"Evaluations use the name {taken[0]!r}. Give that reward part another.")
    if not (
        isinstance(reward.outcomes, Mapping) and all(isinstance(r, str) for r in reward.outcomes)
    ):
        raise UserError('Reward.outcomes maps a role to its outcome: {"white": 1, "black": -1}.')
    values = [reward.outcome, *reward.parts.values(), *reward.outcomes.values()]
    values += [value for _, named in local for value in named.values()]
    if not all(map(_is_number, values)):
        raise UserError(f"A reward's outcome, parts and local values must be numbers: {values}")
    if not all(map(math.isfinite, values)):
        raise _NotFinite(f"it gave {values}, which is not finite")
    parts = {name: float(value) for name, value in reward.parts.items()}
    own = {key: {name: float(value) for name, value in named.items()} for key, named in local}
    outcomes = {role: float(value) for role, value in reward.outcomes.items()}
    return replace(reward, outcome=float(reward.outcome), parts=parts, local=own, outcomes=outcomes)


def _with_overlong_penalties(state: EpisodeState, reward: Reward) -> Reward:
    """DAPO's: it grows from nothing to the whole penalty over a role's last allowed tokens."""
    (buffer, penalty), local = state.config.overlong, dict(reward.local)
    for call in filter(lambda call: call.trained, state.episode.calls):
        limit = state.config.role(call.role).max_tokens
        share = max(len(call.reply.ids) - limit + buffer, 0) / buffer
        local[call] = {**local.get(call, {}), "overlong": -penalty * share}
    return replace(reward, local=local)
