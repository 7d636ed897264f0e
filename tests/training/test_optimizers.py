"""`optimizer.rule` takes optax's optimizers, by name or as a function."""

import jax
import numpy as np
import optax
import pytest

import jaxagents as ja
from jaxagents.config.recipes import build_config
from jaxagents.learning.optimizer import Optimizer, TrainState
from tests.quick import lines, weights

RECIPE = """
import optax
from tests.training.test_training import doors_config

def get_config():
    return doors_config() | {"optimizer.rule": optax.contrib.muon}
"""


def optimizer(**section):
    return Optimizer.of(build_config({"optimizer": section}).optimizer)


@pytest.mark.long
@pytest.mark.parametrize("rule", [{}, {"optimizer.rule": "adafactor"}], ids=["muon", "adafactor"])
def test_a_recipe_trains_on_a_sharded_mesh_and_resumes_exactly(rule, tmp_path):
    (recipe := tmp_path / "recipe.py").write_text(RECIPE)
    settings = rule | {"mesh.fsdp": 2, "mesh.tensor": 2, "data.eval": "", "steps": 6}
    settings["optimizer.learning_rate"] = 0.02
    ja.train(recipe, tmp_path / "unbroken", settings)
    for steps in (2, 6):
        ja.train(recipe, tmp_path / "resumed", settings | {"steps": steps})
    unbroken, resumed = (lines(tmp_path / run / "metrics.jsonl") for run in ("unbroken", "resumed"))
    assert resumed == unbroken
    assert unbroken[-1]["reward"] > unbroken[0]["reward"] + 0.3
    assert unbroken[2]["grad_norm"] > 0  # So the restored moments were used.
    ends = (weights(tmp_path / run) for run in ("unbroken", "resumed"))
    jax.tree.map(np.testing.assert_array_equal, *ends)


def test_muon_gives_each_layers_matrix_what_optax_gives_a_lone_matrix():
    rng = np.random.default_rng(0)
    params, grads = ({"q": rng.normal(size=(2, 4, 6)).astype("float32")} for _ in range(2))
    ours = optimizer(rule="optax.contrib.muon", max_grad_norm=0)
    stepped, _ = ours.apply(TrainState(params, ours.init(params)), grads, 0.1)
    for before, grad, after in zip(params["q"], grads["q"], stepped.params["q"], strict=True):
        theirs = optax.contrib.muon(0.1)
        update, _ = theirs.update(grad, theirs.init(before), before)
        np.testing.assert_allclose(after, before + update, atol=1e-5)


def test_a_rule_with_no_rate_gets_the_schedules():
    ours, params = optimizer(rule=optax.scale_by_sign), {"w": np.zeros(2, "float32")}
    stepped, _ = ours.apply(TrainState(params, ours.init(params)), {"w": np.array([3, -0.1])}, 0.5)
    assert stepped.params["w"].tolist() == [-0.5, 0.5]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"rule": "adamm"}, "Did you mean 'adam"),
        ({"rule": "sgd", "options": {"momentun": 0.9}}, "momentum"),
        ({"rule": optax.sgd(0.1)}, "optimizer.rule.*function"),
        ({"rule": "lbfgs"}, "optimizer.rule raised"),
    ],
)
def test_a_rule_that_cannot_work_is_refused_at_once(section, message):
    with pytest.raises(ja.UserError, match=message):
        optimizer(**section)
