"""Runs each notebook's cells, with the tiny model in place of any download."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest

import jaxagents
from tests.quick import QUICK

NOTEBOOKS = sorted((Path(__file__).parents[1] / "colabs").glob("*.ipynb"))


@pytest.mark.slow
@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs(notebook, checkpoint, tmp_path, monkeypatch):
    real_train, trained = jaxagents.train, []

    def small_train(recipe, workdir, overrides=None):
        small = QUICK | {"steps": 1, "rollout.tasks": 2, "warm_start.steps": 0}
        if recipe == "mhgpo:small":
            small |= {"model.name": "tiny", "data.train": "world:train", "data.eval": "world:test"}
        elif isinstance(recipe, dict):
            small |= {"model.name": checkpoint}
        trained.append(real_train(recipe, workdir, (overrides or {}) | small))
        return trained[-1]

    monkeypatch.setattr(jaxagents, "train", small_train, raising=False)
    monkeypatch.setattr(
        jaxagents.Trainer, "from_recipe", partial(jaxagents.Trainer.from_recipe, overrides=QUICK)
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.75")  # So that it is put back.
    names = {}
    for cell in json.loads(notebook.read_text())["cells"]:
        if cell["cell_type"] == "code" and not cell["source"][-1].startswith(("%pip", "!")):
            exec("".join(cell["source"]), names)
    assert {(team.step, team._repr_html_()[:7]) for team in trained} == {(1, "<iframe")}
    if notebook.stem == "3_credit_assignment":
        trained_roles = [
            k for k, n in names["metrics"].items() if k.endswith("trained_tokens") and n
        ]
        assert (trained_roles, names["trainer"].step) == (["roles/rewriter/trained_tokens"], 1)


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.parametrize(("driver", "extra"), [("/bin/nvidia-smi", "[cuda12]"), (None, "")])
def test_a_notebook_installs_the_gpu_extra_on_a_gpu(notebook, driver, extra, monkeypatch):
    monkeypatch.setattr(shutil, "which", {"nvidia-smi": driver}.get)
    cells = (cell["source"] for cell in json.loads(notebook.read_text())["cells"])
    [(*code, magic)] = (source for source in cells if source[-1].startswith("%pip"))
    names = {}
    exec("".join(code), names)
    assert magic.format(**names).endswith(f'"./jaxagents{extra}"')
