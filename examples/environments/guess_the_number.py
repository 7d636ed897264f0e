"""Trains on a game of GEM. It needs `pip install '.[gem]'`.

jaxagents train examples/environments/guess_the_number.py --workdir runs/guess
"""

from jaxagents import environments


def get_config():
    """Returns the recipe's settings, which override the defaults."""
    return environments.gem("game:GuessTheNumber-v0-easy") | {"role.max_tokens": 32}
