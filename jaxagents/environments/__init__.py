"""Makes an outside environment a recipe: its tasks, its held-out split and its own scoring.

Each function here returns a config, to which a recipe adds its model and its settings:

    def get_config():
        return environments.gem("game:GuessTheNumber-v0-easy") | {"model.name": "Qwen/Qwen3-4B"}

docs/environments.md describes each, and names the extra that it needs.
"""

import sys
from collections.abc import Mapping
from typing import Any

REPORTED_REWARD = "jaxagents.environments.scoring:reported_reward"


def _recipe(team: str, options: Mapping[str, Any], **settings: Any) -> dict[str, Any]:
    return {
        "team": f"jaxagents.environments.{team}",
        **{f"team_options.{name}": value for name, value in options.items()},
        "reward": REPORTED_REWARD,
        "data.train": "team:train",
        "data.eval": "team:test",
        **settings,
    }


def _game(kind: str, name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    # A step's reward is a local one, and the outcome is their sum. `outcome` would count both.
    rule = {"credit.rule": "local"}
    return _recipe("games:game_team", {"kind": kind, "name": name, **options}, **rule)


def gym(make: str, **options: Any) -> dict[str, Any]:
    """Returns a recipe for anything with Gym's `reset(seed=...)` and `step(text)`.

    Args:
        make: What makes one environment, as `module:name` or `file.py:name`.
        **options: Those of `games.game_team`, such as `turns`, and `arguments` for `make`.
    """
    return _game("gym", make, options)


def gem(name: str, **options: Any) -> dict[str, Any]:
    """Returns a recipe for the environment of this id in GEM. The options are as in `gym`."""
    return _game("gem", name, options)


def openenv(url: str, **options: Any) -> dict[str, Any]:
    """Returns a recipe for the OpenEnv server at this address. The options are as in `gym`."""
    return _game("openenv", url, options) | {"branching.rule": "independent"}


def textarena(name: str, players: int = 1, **options: Any) -> dict[str, Any]:
    """Returns a recipe for a TextArena game, whose roles are `player0`, `player1` and so on."""
    game = _game("textarena", name, {"players": players, **options})
    return game | {"credit.rule": "outcome"}  # It pays each side only at the end.


def reasoning_gym(name: str, **options: Any) -> dict[str, Any]:
    """Returns a recipe for a data set of reasoning-gym.

    Args:
        name: The data set's name.
        **options: Those of `puzzles.puzzle_team`, such as `arguments` for its generator.
    """
    return _recipe("puzzles:puzzle_team", {"name": name, **options})


def verifiers(
    env: Mapping[str, Any], python: str = sys.executable, **options: Any
) -> dict[str, Any]:
    """Returns a recipe for an environment of verifiers. Each of its agents is a role.

    Args:
        env: The `env` block of a verifiers config, such as `{"taskset": {"id": "gsm8k-v1"}}`.
        python: A Python that has verifiers and the environment. Its pins clash with ours, so it
            usually is that of a virtual environment of its own.
        **options: Those of `verifiers_team.verifiers_team`.
    """
    # Its harnesses run tools of their own, which cannot be replayed, and first install themselves.
    settings = {"branching.rule": "independent", "rollout.tool_timeout": 600}
    settings["reward"] = "jaxagents.environments.verifiers_team:verifiers_reward"
    return _recipe(
        "verifiers_team:verifiers_team", {"env": env, "python": python, **options}, **settings
    )
