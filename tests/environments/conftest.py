import socket
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

from jaxagents.assembly.setup import Setup
from jaxagents.config.recipes import build_config
from jaxagents.rollout.runner import roll_out
from tests.scripted import Scripted


@pytest.fixture
def play(chat):
    """Rolls out a recipe's first held-out tasks with a scripted model, and returns the trees."""

    def play(recipe, script, count=4, **overrides):
        limits = {"role": {"max_prompt_tokens": 20_000, "max_tokens": 200}}
        setup = Setup(build_config(recipe | limits, overrides))
        rollouts = setup.method.rollouts(1, setup.held_out[0].tasks[:count])
        config = setup.team.rollout_config({"": chat}, training=True)
        return roll_out(config, Scripted(chat.vocabulary, script), rollouts)

    return play


@pytest.fixture(scope="session")
def echo_port(tmp_path_factory):
    """The port of OpenEnv's sample server, which pays a tenth for each character of a message."""
    from openenv.cli.commands.init import _copy_and_template_file

    folder = tmp_path_factory.mktemp("openenv") / "echo"
    template = Path(find_spec("openenv").origin).parent / "cli/templates/openenv_env"
    names = {"__ENV_NAME__": "echo", "__ENV_CLASS_NAME__": "Echo", "__ENV_TITLE_NAME__": "Echo"}
    names["max_concurrent_envs=1"] = "max_concurrent_envs=99"
    for source in template.rglob("*.py"):
        name = str(source.relative_to(template)).replace("__ENV_NAME__", "echo")
        _copy_and_template_file(source, folder / name, names)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [sys.executable, "-m", "uvicorn", "echo.server.app:app", "--port", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(words, cwd=folder.parent, **quiet) as server:
        while server.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        yield port
        server.kill()
