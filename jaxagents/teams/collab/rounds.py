"""Plays rounds on a workspace, and scores them. Each role acts on its own observation alone."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from jaxagents.rollout.team import Team
from jaxagents.teams.collab.prompts import Plain
from jaxagents.teams.collab.workspace import EDITS, WAIT, Action, Move, Workspace
from jaxagents.types.errors import UserError, unknown
from jaxagents.types.tree import Call, Episode, Reply, Reward

Cast = Mapping[str, Sequence[str]]
"""A cast gives each role the verbs that it may use."""
Tools = Callable[[Action, str], Awaitable[str]]
"""This returns the result of an action's tool, given what the role wrote for it."""


@dataclass(frozen=True)
class Work:
    """Holds a collaboration's product and its final workspace. As text, it is the product."""

    text: str
    workspace: Workspace
    token_budget: int

    def __str__(self) -> str:
        return self.text


def cast_of(maker: str, count: int, checker: str, checks: Sequence[str]) -> Cast:
    """Returns a planner, `count` numbered makers, and a checker that also integrates the drafts."""
    if count < 1:
        raise UserError(f"The team needs at least one {maker}.")
    makers = {f"{maker}{number + 1}": EDITS for number in range(count)}
    return {"planner": ("plan", "finalize", "handoff"), **makers, checker: ("integrate", *checks)}


def turn_order(cast: Cast, schedule: str, rounds: int) -> Sequence[Cast]:
    """Returns the roles that act together in each round. All schedules have equally many turns."""
    if schedule == "parallel":
        return [cast] * rounds
    if schedule == "sequential":
        return [{role: verbs} for role, verbs in cast.items()] * rounds
    if schedule == "solo":
        every_verb = list(dict.fromkeys(verb for verbs in cast.values() for verb in verbs))
        return [{"agent": every_verb}] * (rounds * len(cast))
    raise unknown("schedule", schedule, ("parallel", "sequential", "solo"))


async def collaborate(
    team: Team, workspace: Workspace, order: Sequence[Cast], style: Plain, tools: Tools, tokens: int
) -> None:
    """Plays the rounds of `order`, until a role ends the work or `tokens` have been generated."""

    async def act(role: str, verbs: Sequence[str]) -> Move:
        seen = workspace.observe(role)
        offered = style.offered(workspace, verbs)
        action, choice = WAIT, Reply("")
        if len(offered) > 1:
            prompt = style.choosing(seen, offered)
            choice = await team.ask(role, prompt, prefix=style.choice_prefix, choices=offered)
            action = offered[choice.picked[0]] if choice.picked else WAIT
        needed = workspace.texts_needed(action)
        replies = await team.gather(*(style.write(team, seen, piece) for piece in needed))
        texts = list(map(style.text_of, replies))
        if action.verb == "probe" and replies[0].cut:
            texts = [""]  # Half an assertion would fail even a right program, in every later test.
        result = await tools(action, "".join(texts)) if all(texts) else ""
        return Move(role, action, texts, result, sum(len(r.ids) for r in (choice, *replies)))

    for cast in order:
        moves = await team.gather(*(act(role, verbs) for role, verbs in cast.items()))
        workspace.apply(moves)
        tokens -= sum(move.tokens for move in moves)
        if workspace.ending or tokens <= 0:
            break
    workspace.ending = workspace.ending or "budget"


def joint_reward(
    episode: Episode, measures: Mapping[str, float], speed: float, talk: float, rule: float
) -> Reward:
    """Returns the reward that trades a product's quality against speed and coordination.

        quality * (1 - speed * critical path - talk * coordination) - rule * invalid actions

    The quality is among `measures`, which are all logged. The critical path is a share of the token
    budget. Coordination is the share of that budget which went on plans and reviews, plus the share
    of turns that were redundant or conflicted. Both are at most 1, and they scale with quality:
    otherwise quitting at once would beat an honest try that failed.
    """
    work: Work = episode.result
    counts = work.workspace.counts
    turns = max(counts["turns"], 1)
    path = min(_critical_path(episode) / work.token_budget, 1)
    wasted = (counts["redundant"] + counts["conflicting"]) / turns
    coordination = min(counts["message_tokens"] / work.token_budget + wasted, 1)
    discount = 1 - speed * path - talk * coordination
    outcome = measures["quality"] * discount - rule * counts["invalid"]
    parts = {
        **measures,
        "critical_path": path,
        "coordination": coordination,
        "valid_actions": 1 - counts["invalid"] / turns,
        **{key: counts[key] for key in ("invalid", "redundant", "conflicting", "message_tokens")},
        "generated": sum(len(call.reply.ids) for call in episode.calls),
        "finalized": work.workspace.ending == "finalize",
    }
    return Reward(outcome, parts, metric="joint reward" if speed or talk or rule else "quality")


def _critical_path(episode: Episode) -> int:
    """Counts the tokens generated along the longest chain of dependent calls."""
    tokens_up_to: dict[Call, int] = {}
    for call in episode.calls:
        before = max((tokens_up_to[parent] for parent in call.parents), default=0)
        tokens_up_to[call] = before + len(call.reply.ids)
    return max(tokens_up_to.values(), default=0)
