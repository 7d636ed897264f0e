"""A run that takes a second: one role guesses a digit, and a higher digit earns more."""

import jaxagents as ja

DIGITS = list("0123456789")


def numbers(start, stop):
    """A task for each number, whose question spells its digits."""
    return [ja.Task(" ".join(str(number)), id=f"task-{number}") for number in range(start, stop)]


async def guess(team, task):
    return (await team.ask("agent", task.question, choices=DIGITS)).text


def higher_is_better(episode, task):
    return int(episode.result) / 9


def digits_config(**overrides):
    return {
        "model.name": "tiny",
        "team": guess,
        "reward": higher_is_better,
        "data.train": numbers(100, 108),
        "data.eval": numbers(200, 212),
        "role": {"max_prompt_tokens": 56, "max_tokens": 8},
        "sampler": {"decode_rows": [32], "prefill_tokens": [64]},
        "learner.pack_tokens": [64],
        "eval.sample": True,
        "steps": 2,
        "mesh.fsdp": 1,
    } | overrides
