"""Trains Nim from small piles to large ones. docs/experiments.md takes it from sweep to test."""

from pathlib import Path

HERE = Path(__file__).parent


def small_piles_first(step):
    """Returns the weights of the two training files at this step."""
    large = min(step / 10, 0.7)
    return [1 - large, large]


def get_config():
    """Returns the recipe's settings, which override the defaults."""
    return {
        "model.name": "tiny:nim",
        "team": "jaxagents.teams.selfplay:nim_team",
        "team_options.prompts": "terse",
        "reward": "jaxagents.teams.selfplay:game_reward",
        "data": {
            "train": [str(HERE / "small_piles.csv"), str(HERE / "large_piles.csv")],
            "fields": {"info": "stones,first", "answers": ""},
            "weights": small_piles_first,
            "eval": "world:nim/tune",
        },
        "role": {"max_prompt_tokens": 8, "max_tokens": 2},
        "branching.group": 8,
        "loss.kl": 0.0,
        "eval": {"every": 5, "patience": 2, "team_options.opponent": "random"},
        "learner.pack_tokens": [512],
        "sampler": {"decode_rows": [128], "prefill_tokens": [64]},
        "steps": 30,
    }
