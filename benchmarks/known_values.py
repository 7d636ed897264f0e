"""Measures how well each kind of critic learns, on a task whose true values are known.

A question's second word and the first role's reply set the odds of a coin. The policy stands still.
"""

import json
from itertools import product
from typing import Any

import numpy as np

import jaxagents as ja
from jaxagents.demo.worlds.houses import HOUSES, MASTERS, PUPILS

DOORS, STEPS, HELD_OUT = ["1", "2"], 60, 64
_rng = np.random.default_rng(0)
ODDS = dict(zip(MASTERS, _rng.uniform(0, 0.7, len(MASTERS)), strict=True))
_questions = (" ".join(words) for words in product(PUPILS, MASTERS, HOUSES[:24]))
TASKS = [ja.Task(str(question)) for question in _rng.permutation(list(_questions))]


def chance(task: ja.Task, door: str | None) -> float:
    """Returns the true odds of the coin, after this door or before any is chosen."""
    return ODDS[task.question.split()[1]] + 0.3 * (0.5 if door is None else DOORS.index(door))


async def team(team: ja.Team, task: ja.Task) -> str:
    """Asks two roles, of which only the first affects the reward."""
    door = await team.ask("first", task.question, " pick", choices=DOORS)
    await team.ask("second", task.question, " ", door, " answer", choices=DOORS)
    return door.text


def explained(rule: str, scale: float, offset: float, overrides: dict[str, Any]) -> float:
    """Trains a critic, and returns the share of the true values' variance that it explains.

    The reward is `offset`, plus `scale` if the coin comes up.
    """
    coins = np.random.default_rng(1)

    async def reward(episode: ja.Episode, task: ja.Task) -> float:
        return offset + scale * (coins.random() < chance(task, episode.result))

    config = {
        "model.name": "tiny",
        "team": team,
        "reward": reward,
        "data.train": TASKS[HELD_OUT:],
        "role": {"max_prompt_tokens": 12, "max_tokens": 2, "temperature": 1000.0},
        "sampler": {"decode_rows": [128], "prefill_tokens": [256]},
        "rollout.tasks": 32,
        "credit.rule": rule,
        "loss.kl": 0,
        "learner.pack_tokens": [256],
        "optimizer": {"learning_rate": 0, "decay_steps": STEPS},
        "critic.learning_rate": 5e-4,
    }
    trainer = ja.Trainer.from_recipe(config, overrides)
    for _ in range(STEPS):
        batch = trainer.annotate(trainer.roll_out())
        trainer.update(batch, trainer.credit(batch))
    batch = trainer.annotate(trainer.roll_out(TASKS[:HELD_OUT]))
    pairs = []
    for tree in batch.trees:
        for episode in tree.episodes:
            for turn, call in enumerate(episode.calls):
                key = {"critic": call, "central": (episode, turn), "factorised": (call, "v")}[rule]
                odds = chance(tree.task, episode.result if turn else None)
                pairs.append((batch.values[key][0], offset + scale * odds))
    values, true = np.array(pairs).T
    return float(1 - np.mean((values - true) ** 2) / true.var())


if __name__ == "__main__":
    for rule, (scale, offset) in product(("critic", "central", "factorised"), ((1, 0), (100, 500))):
        share = explained(rule, scale, offset, {})
        print(json.dumps({"rule": rule, "scale": scale, "explained": round(share, 3)}), flush=True)
