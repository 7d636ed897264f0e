"""Self-play at Nim: two players take one to three stones in turn, and the last stone wins."""

import random

from jaxagents.rollout.team import Team
from jaxagents.teams.prompting import style_named, with_system_message
from jaxagents.types.errors import UserError, unknown
from jaxagents.types.tree import Episode, Reward, Task

PLAYERS = ("player", "rival")
_RULES = "Two players take 1, 2 or 3 stones in turn. Whoever takes the last stone wins."
_PROMPTS = {
    "full": f"{_RULES} It is your turn, and {{}} stones are left. How many do you take?",
    "guided": "Take the last stone to win. Stones left: {}. How many do you take?",
    "terse": "stones {}",
}


async def nim_team(
    team: Team, task: Task, *, opponent: str = "rival", prompts: str = "full"
) -> str:
    """Plays one game between the roles `player` and `rival`, and returns the winner's role.

    The task's `info` has the number of `stones`. If its `first` is 1, the rival moves first.

    Args:
        opponent: With `random`, the rival moves by chance, and asks no model.
        prompts: The style of the prompts: full, guided or terse.

    Example:
        jaxagents train selfplay:demo --workdir runs/nim --config.team_options.opponent=random
    """
    if opponent not in ("rival", "random"):
        raise unknown("opponent", opponent, ("rival", "random"))
    prompt = style_named(_PROMPTS, prompts)
    if "stones" not in task.info:
        raise UserError('A game needs a task whose info says how it starts, as in {"stones": 9}.')
    stones = int(task.info["stones"])
    turn = int(task.info.get("first", 0))
    team = with_system_message(team, task)
    rng = random.Random(task.question)
    while True:
        role = PLAYERS[turn % 2]
        moves = [str(count) for count in range(1, min(stones, 3) + 1)]
        if role == "rival" and opponent == "random":
            stones -= int(rng.choice(moves))
        else:
            stones -= int((await team.ask(role, prompt.format(stones), choices=moves)).text)
        if stones == 0:
            return role
        turn += 1


def game_reward(episode: Episode, task: Task) -> Reward:
    """Pays 1 to the winner of `nim_team`'s game, and 0 to the loser. The score is the player's."""
    outcomes = {role: float(role == episode.result) for role in PLAYERS}
    return Reward(outcomes["player"], outcomes=outcomes, metric="win_rate")
