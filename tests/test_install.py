"""The package as a user gets it: installed outside the checkout, with no torch or TensorFlow."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.offline import STACK, WHEELS, closure
from tests.quick import flags

ROOT = Path(__file__).parents[1]

# A None in sys.modules makes a package both unfindable and unimportable.
WITHOUT_TORCH = """
import sys
sys.modules.update(torch=None, tensorflow=None)
import jaxagents.cli, jaxagents.configs
for module in (jaxagents.cli, jaxagents.configs):
    assert module.__file__.startswith(sys.argv[1]), module.__file__
sys.exit(jaxagents.cli.main(sys.argv[2:]))
"""


def test_the_wheels_bring_all_that_they_require():
    assert closure(WHEELS) - closure(STACK) <= WHEELS


def test_the_oldest_and_newest_jax_that_can_be_installed_are_those_that_are_tested():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (jax,) = (one for one in map(Requirement, listed) if one.name == "jax")
    oldest = re.search(r"^jax==(.*)", (ROOT / "constraints.txt").read_text(), re.M)[1]
    line, patch = re.search(r"NEWEST_JAX := (.*)\.(\d+)", (ROOT / "Makefile").read_text()).groups()
    assert set(map(str, jax.specifier)) == {f">={oldest}", f"<{line}.{int(patch) + 1}"}


@pytest.mark.long
def test_the_demo_trains_from_a_built_wheel(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    for name in ("jaxagents", "configs"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    install = ["pip", "install", "--quiet", "--no-deps", "--target", target, source]
    subprocess.run([sys.executable, "-m", *install], check=True)
    train = ["train", "mhgpo:demo", "--workdir", "run", *flags(steps=1)]
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, target, *train],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(target), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"workdir": "run", "step": 1}
