"""The scripts in `benchmarks/`."""

import random
import runpy
from pathlib import Path

import pytest

from jaxagents.text.vocabulary import Vocabulary
from tests.checkpoints import write_tokenizer

ROOT = Path(__file__).parents[1]


def test_the_host_benchmark_plays_whole_episodes_under_the_recipes_prompts(tmp_path):
    host, model, rng = runpy.run_path(str(ROOT / "benchmarks/host.py")), tmp_path, random.Random(0)
    writer = host["Writer"](Vocabulary(write_tokenizer(model)), 0)
    # This tokenizer has no words for the writer to draw from.
    writer.words = lambda count: " ".join(rng.choices("abcdefgh", k=count))
    assert host["search_step"](model, writer, 1)["calls"] >= 6
    assert host["long_chat"](model, writer, 2)["calls"] == 8


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "scale"), [("critic", 1), ("central", 100), ("factorised", 1)])
def test_critics_explain_the_known_values(rule, scale):
    explained = runpy.run_path(str(ROOT / "benchmarks/known_values.py"))["explained"]
    assert explained(rule, scale, 5 * scale, {"mesh.fsdp": 1}) > 0.8
