"""Trains on a data set of reasoning-gym. It needs `pip install '.[reasoning-gym]'`.

jaxagents train examples/environments/sums.py --workdir runs/sums
"""

from jaxagents import environments


def get_config():
    """Returns the recipe's settings, which override the defaults."""
    sizes = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 2}
    return environments.reasoning_gym("chain_sum", arguments=sizes, prompt="") | {
        # The question ends in "=", so the model goes on from there, with no chat template.
        "role": {"chat": False, "max_tokens": 5},
        "rollout.tasks": 8,
        "branching.group": 6,
        "loss": {"kl": 0.0, "drop_flat": True},
        "optimizer.learning_rate": 2e-5,
        "steps": 25,
    }
