"""The scripts in `benchmarks/`."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "scale"), [("critic", 1), ("central", 100), ("factorised", 1)])
def test_critics_explain_the_known_values(rule, scale):
    explained = runpy.run_path(str(ROOT / "benchmarks/known_values.py"))["explained"]
    assert explained(rule, scale, 5 * scale, {"mesh.fsdp": 1}) > 0.8
