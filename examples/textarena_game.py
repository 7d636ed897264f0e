"""Trains on TextArena's tic-tac-toe, through `team.env`. It needs `pip install textarena`.

jaxagents train examples/textarena_game.py --workdir runs/tictactoe
"""

import re

import textarena

import jaxagents as ja

SIDES = ("noughts", "crosses")


class Game:
    """Holds one game. A fork opens a new one, and repeats the moves so far."""

    def __init__(self, seed):
        self.env = textarena.make("TicTacToe-v0")
        self.env.reset(num_players=2, seed=seed)

    def look(self):
        """Returns whose turn it is, the board, and the legal moves."""
        player, history = self.env.get_observation()
        board, _, moves = history.rpartition("Current Board:")[2].partition("Available Moves:")
        return player, board.strip("\n"), re.findall(r"\d", moves)

    def play(self, move):
        """Makes a move. It returns each player's reward if the game is over, and otherwise None."""
        is_over, _ = self.env.step(f"[{move}]")
        return self.env.close()[0] if is_over else None


async def tic_tac_toe(team, task):
    """Plays one game between the two sides' roles, and returns each role's reward."""
    game = team.env(Game, seed=int(task.id))
    rewards = None
    while rewards is None:
        player, board, moves = await game.look()
        prompt = f"Tic-tac-toe. Which square do you take?\n{board}\nYou are {'OX'[player]}."
        move = await team.ask(SIDES[player], prompt, choices=moves)
        rewards = await game.play(move.text)
    return {SIDES[player]: value for player, value in rewards.items()}


def by_the_rules(episode, task):
    """Gives each side the reward that the game gave it."""
    return ja.Reward(outcomes=episode.result)


def get_config():
    """Returns the recipe's settings, which override the defaults."""
    return {
        "team": tic_tac_toe,
        "reward": by_the_rules,
        "data.train": [ja.Task(f"game {n}") for n in range(100)],
        "role": {"system": "You play games.", "max_prompt_tokens": 128, "max_tokens": 2},
        "rollout.tasks": 2,
        "loss.kl": 0.0,
        "steps": 10,
    }
