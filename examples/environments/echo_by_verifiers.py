"""Trains on a verifiers environment: its `openenv` taskset, with OpenEnv's sample server.

docs/environments.md says how to install verifiers and how to start that server.

jaxagents train examples/environments/echo_by_verifiers.py --workdir runs/echo
"""

from jaxagents import environments


def get_config(port="8000"):
    """Returns the recipe's settings, which override the defaults."""
    env = {
        "taskset": {"id": "openenv", "base_url": f"http://127.0.0.1:{port}", "resets": [{}] * 20},
        "player": {"harness": {"id": "null"}, "max_turns": 2},
    }
    return environments.verifiers(env, ".venv-verifiers/bin/python") | {"rollout.tasks": 2}
