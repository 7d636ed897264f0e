"""Plays rounds on a workspace. Each role acts on its own observation alone."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from jaxagents.rollout.team import Team
from jaxagents.teams.collab.prompts import Plain
from jaxagents.teams.collab.workspace import WAIT, Action, Move, Workspace
from jaxagents.types.errors import UserError, unknown
from jaxagents.types.tree import Reply

PLANNER = ("plan", "finalize", "handoff")
MAKER = ("draft", "repair")
_SCHEDULES = ("parallel", "sequential", "solo")

Cast = Mapping[str, Sequence[str]]
"""Each role's verbs."""
Tools = Callable[[Action, str], Awaitable[str]]
"""The result of an action's tool, given what the role wrote."""


@dataclass(frozen=True)
class Work:
    """What a collaboration returns."""

    text: str
    workspace: Workspace
    token_budget: int

    def __str__(self) -> str:
        return self.text


def cast_of(maker: str, count: int, checker: str, checks: Sequence[str]) -> Cast:
    if count < 1:
        raise UserError(f"The team needs at least one {maker}.")
    makers = {f"{maker}{number + 1}": MAKER for number in range(count)}
    return {"planner": PLANNER, **makers, checker: ("integrate", *checks)}


def turn_order(cast: Cast, schedule: str, rounds: int) -> Sequence[Cast]:
    """Who acts together. Every schedule has the same number of turns."""
    if schedule not in _SCHEDULES:
        raise unknown("schedule", schedule, _SCHEDULES)
    if schedule == "parallel":
        return [cast] * rounds
    if schedule == "sequential":
        return [{role: verbs} for role, verbs in cast.items()] * rounds
    everything = list(dict.fromkeys(verb for verbs in cast.values() for verb in verbs))
    return [{"agent": everything}] * (rounds * len(cast))


async def collaborate(
    team: Team, workspace: Workspace, order: Sequence[Cast], style: Plain, tools: Tools, tokens: int
) -> None:
    """Ends on finalize, a hand-off, the last round, or once `tokens` have been generated."""

    async def act(role: str, verbs: Sequence[str]) -> Move:
        seen, offered = workspace.observe(role), style.offered(workspace, verbs)
        replies: list[Reply] = []
        action = WAIT
        if len(offered) > 1:
            replies.append(await team.ask(role, style.choosing(seen, offered), choices=offered))
            action = next((offered[index] for index in replies[0].picked), WAIT)
        if not workspace.allows(action):
            return Move(role, action, tokens=_length(replies))
        steps = workspace.steps_of(action)
        written = await team.gather(*(style.write(team, seen, step) for step in steps))
        texts = [text for _, text in written]
        result = await tools(action, "".join(texts)) if all(texts) else ""
        return Move(role, action, texts, result, _length([*replies, *(r for r, _ in written)]))

    for acting in order:
        moves = await team.gather(*(act(role, verbs) for role, verbs in acting.items()))
        workspace.apply(moves)
        tokens -= sum(move.tokens for move in moves)
        if workspace.ending or tokens <= 0:
            break
    workspace.ending = workspace.ending or "budget"


def _length(replies: Sequence[Reply]) -> int:
    return sum(len(reply.ids) for reply in replies)
