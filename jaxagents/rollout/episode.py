"""Runs the team's function once, and scores what it did."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping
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

# An evaluation prints each part of a reward beside these keys, so no part may have their names.
_RESERVED = (
    *("score", "pass", "pass_all", "calls", "tokens", "gain", "failed", "excluded"),
    *("step", "dataset", "metric", "corpus", "n", "tasks", "samples"),
    *("way", "left_out", "seen", "picks_best", "lowest_reward", "failure_reward", "failed_share"),
    *("sampled", "trimmed", "results"),
)
_SHOWN_CHARACTERS = 300


async def run_episode(state: EpisodeState, task: Task) -> Episode:
    """Runs the team's function and then its reward, and returns the finished episode.

    An `ActionError` fails the episode, and an outage excludes it. Any other error is raised.
    """
    episode = state.episode
    try:
        await _run_team(state, task)
        state.refuse_too_many_calls()
        if state.config.is_scored and not state.outages:
            _raise_caused_outage(state)
            reward = _paid_to_scopes(await _reward(state, task), episode)
            _raise_caused_outage(state)
            episode.reward = _with_overlong_penalties(state, reward)
    except ActionError as error:
        episode.status, episode.error = "failed", f"{type(error).__name__}: {error}"
    except Outage as error:
        state.outages.append(str(error))
    finally:
        await _close(state.closers)  # A reward may have opened environments of its own.
        await _close(state.workspace_closers)
        episode.workspaces = []
    if state.outages:  # These include any that the team caught.
        episode.status, episode.error = "excluded", min(state.outages)
    episode.error = masked(episode.error)
    return episode


def _raise_caused_outage(state: EpisodeState) -> None:
    """Fails the episode for an outage that its reply caused, even if the team caught that."""
    if state.caused_outages:
        raise state.caused_outages[0]


async def _run_team(state: EpisodeState, task: Task) -> None:
    """Runs the team's function, and then closes its gateway and all but its workspaces."""
    visible_task = task.without_gold()
    team = Team(state, visible_task, task)
    scope = Scope()
    CURRENT.set(scope)
    error: BaseException | None = None
    try:
        # This timeout has no deadline until `interrupt` sets one.
        async with asyncio.timeout(None) as limit:
            state.interrupt = lambda: None if limit.expired() else limit.reschedule(0)
            state.episode.result = await state.config.team(team, visible_task)
        state.refuse_race(scope)
    except BaseException as raised:
        error = raised
    try:
        if state.session:
            error = state.session.close(error)
        # A deadline of the team's own that cut a call short has already been noted as an outage.
        if error and not (state.was_cut_short and isinstance(error, TimeoutError)):
            raise error
    finally:
        state.has_ended = True
        await _close(state.closers)
        state.episode.calls.sort(key=lambda call: call.place)
        state.episode.workspaces.sort(key=lambda workspace: workspace.scope)
        state.episode.tools.sort(key=lambda use: use.place)


async def _close(closers: list[Callable[[], Awaitable[Any]]]) -> None:
    while closers:
        await closers.pop(0)()


async def _reward(state: EpisodeState, task: Task) -> Reward:
    """Returns the episode's checked reward. An error in the reward function stops the run.

    Excluding such episodes would let the policy escape its score with a reply that breaks it.
    """
    try:
        return _checked(await _call_reward(state, task))
    except ToolError as error:
        reply = masked(str(state.episode.result))[:_SHOWN_CHARACTERS]
        raise UserError(
            f"The reward failed on the reply {reply!r}: {masked(str(error))[:_SHOWN_CHARACTERS]}. "
            "If such a reply should fail, raise jaxagents.ActionError. If the cause is no fault "
            "of the team's, raise jaxagents.Outage."
        ) from error


async def _call_reward(state: EpisodeState, task: Task) -> object:
    """Calls the reward function as a tool, or with a `Team` of judges if it takes one."""
    reward = state.config.reward
    assert reward is not None
    if state.episode.reported and hasattr(getattr(reward, "func", reward), "scores_answers"):
        raise UserError(
            "The team calls team.reward, which this reward would ignore. Set "
            "reward=jaxagents.environments.scoring:reported_reward."
        )
    if not state.config.reward_takes_team:
        attempt = partial(run_tool, reward, (state.episode, task), {}, state.config.tool_timeout)
        return await state.replay.scheduler.outside(state.replay.with_retries("reward", attempt))
    team = Team(state.for_judge("reward"), task)
    return await state.without_deadline(reward, state.episode, task, team=team)


def _is_number(value: Any) -> bool:
    """Says whether a value is a number. NumPy's, JAX's and torch's scalars count."""
    return isinstance(value, Real) or (
        getattr(value, "shape", None) == () and not isinstance(value, str)
    )


def _checked(reward: Any) -> Reward:
    """Returns what a reward function gave as a `Reward` of plain floats, or says what is wrong."""
    if _is_number(reward):
        reward = Reward(reward)
    if not isinstance(reward, Reward):
        raise UserError(f"A reward must be a number or a Reward, not {reward!r}.")
    local = reward.local.items()
    if not all(isinstance(k, Call | str | tuple) and isinstance(v, Mapping) for k, v in local):
        raise UserError(
            'Reward.local maps a Call, a role or a scope to named values: {"judge": {"x": 1}}.'
        )
    if taken := [name for name in reward.parts if name in _RESERVED or name.endswith("_se")]:
        raise UserError(f"Evaluations use the name {taken[0]!r}. Give that reward part another.")
    outcomes = reward.outcomes
    if not (isinstance(outcomes, Mapping) and all(isinstance(role, str) for role in outcomes)):
        raise UserError('Reward.outcomes maps a role to its outcome: {"white": 1, "black": -1}.')
    values = [reward.outcome, *reward.parts.values(), *outcomes.values()]
    values += [value for _, named in local for value in named.values()]
    if not all(map(_is_number, values)):
        raise UserError(f"A reward's outcome, parts and local values must be numbers: {values}")
    if not all(map(math.isfinite, values)):
        raise ToolError(f"it gave {values}, which is not finite")
    parts = {name: float(value) for name, value in reward.parts.items()}
    floats = {key: {name: float(value) for name, value in named.items()} for key, named in local}
    outcomes = {role: float(value) for role, value in outcomes.items()}
    outcome = float(reward.outcome)
    return replace(reward, outcome=outcome, parts=parts, local=floats, outcomes=outcomes)


def _paid_to_scopes(reward: Reward, episode: Episode) -> Reward:
    """Pays the local rewards of each scope to its last call, so that more turns earn no more."""
    local = {key: named for key, named in reward.local.items() if not isinstance(key, tuple)}
    last_calls, roles = {call.scope: call for call in episode.calls}, set()
    for scope, named in reward.local.items():
        if not isinstance(scope, tuple):
            continue
        if scope not in last_calls:
            raise UserError(f"Reward.local names {scope}, which is the `scope` of no call.")
        call = last_calls[scope]
        local[call] = {**named, **local.get(call, {})}
        roles.add(call.role)
    return replace(reward, local=local, scored_apart=sorted(roles)) if roles else reward  # type: ignore[arg-type]


def _with_overlong_penalties(state: EpisodeState, reward: Reward) -> Reward:
    """Adds DAPO's length penalty to each trained call, as the local reward `overlong`.

    It grows from nothing to the whole penalty over the last `buffer` tokens that the role allows.
    """
    buffer, penalty = state.config.overlong
    if not buffer:
        return reward
    local = dict(reward.local)
    for call in state.episode.calls:
        if call.trained:
            limit = state.config.role(call.role).max_tokens
            share = max(len(call.reply.ids) - limit + buffer, 0) / buffer
            local[call] = {**local.get(call, {}), "overlong": -penalty * share}
    return replace(reward, local=local)
