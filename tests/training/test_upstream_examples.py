from pathlib import Path

import pytest

import jaxagents
from tests.quick import QUICK, lines

EXAMPLES = Path(__file__).parents[2] / "examples/upstream"
TINY = QUICK | {"model.name": "tiny", "data.train": "world:train", "data.eval_limit": 0}
TINY |= {"steps": 1, "rollout.tasks": 2, "warm_start.steps": 0, "loss.entropy": 0.1}


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "changes", "roles"),
    [("mhgpo", {}, {"rewriter", "reranker"}), ("opd", {"teacher.steps": 1}, {"searcher"})],
)
def test_only_upstream_roles_train(name, changes, roles, tmp_path):
    jaxagents.train(str(EXAMPLES / f"{name}.py"), tmp_path, TINY | changes)
    (line,) = lines(tmp_path / "metrics.jsonl")
    counts = {key: value for key, value in line.items() if key.endswith("/trained_tokens")}
    assert {key.split("/")[1] for key, count in counts.items() if count} == roles
