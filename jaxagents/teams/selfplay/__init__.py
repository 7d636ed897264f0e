"""Self-play at Nim: two players take one to three stones in turn, and the last stone wins."""

import random
from typing import TYPE_CHECKING

from jaxagents.teams.system_message import with_system_message
from jaxagents.types.errors import UserError, unknown
from jaxagents.types.tree import Episode, Reward, Task

if TYPE_CHECKING:
    from jaxagents.rollout.team import Team

PLAYERS = ("player", "rival")
_RULES = "Two players take 1, 2 or 3 stones in turn. Whoever takes the last stone wins."
_PROMPTS = {
    "full": f"{_RULES} It is your turn, and {{}} stones are left. How many do you take?",
    "guided": "Take the last stone to win. Stones left: {}. How many do you take?",
    "terse": "stones {}",
}


async def nim_team(
    team: "Team", task: Task, *, opponent: str = "rival", prompts: str = "full"
) -> str:
    """Returns the winner. A task's `info` has its `stones`, and `first`, which is 0 or 1.

    Args:
        opponent: `rival` is the role of that name. `random` moves by chance, and asks no model.
    """
    if opponent not in ("rival", "random"):
        raise unknown("opponent", opponent, ("rival", "random"))
    if prompts not in _PROMPTS:
        raise unknown("prompts", prompts, _PROMPTS)
    if "stones" not in task.info:
        raise UserError('A game needs a task whose info says how it starts, as in {"stones": 9}.')
    stones, turn = int(task.info["stones"]), int(task.info.get("first", 0))
    team = with_system_message(team, task)
    chance = random.Random(task.question)
    while True:
        role, moves = PLAYERS[turn % 2], [str(n) for n in range(1, min(stones, 3) + 1)]
        if role == "rival" and opponent == "random":
            stones -= int(chance.choice(moves))
        else:
            stones -= int(
                (await team.ask(role, _PROMPTS[prompts].format(stones), choices=moves)).text
            )
        if stones == 0:
            return role
        turn += 1


def game_reward(episode: Episode, task: Task) -> Reward:
    """Each side earns 1 for a win. The score is the player's."""
    outcomes = {role: float(role == episode.result) for role in PLAYERS}
    return Reward(outcomes["player"], outcomes=outcomes, metric="win_rate")
