import json
import shutil

import pytest

import jaxagents
from jaxagents import UserError
from jaxagents.cli import main
from jaxagents.cli.studies import runner
from jaxagents.config import recipes
from jaxagents.config.recipes import build_config
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.resume.settings import settings_to_train
from jaxagents.runs.stored_config import as_stored
from tests.quick import QUICK, flags, lines, train, unpack_format_1

CHANGES = {
    "optimizer.learning_rate": 0.25,
    "team_options": {"hits": 1, "candidates": 2},
    "data": {"train": "world:errands/train", "eval": "world:errands/test"},
}


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def change_recipes(monkeypatch, changes):
    read = recipes._read_recipe
    monkeypatch.setattr(recipes, "_read_recipe", lambda name: build_config(read(name), changes))


def test_a_run_resumes_as_itself_after_its_recipe_has_changed(
    finished_run, run, monkeypatch, capsys
):
    shutil.rmtree(run / "checkpoints/4")
    change_recipes(monkeypatch, CHANGES | {"credit.rule": "outcome"})
    assert main(["train", "mhgpo:demo", "--workdir", str(run), *flags()]) == 0
    assert lines(run / "metrics.jsonl") == lines(finished_run / "metrics.jsonl")
    assert (run / "config.json").read_text() == (finished_run / "config.json").read_text()
    said = capsys.readouterr().err
    assert "Resuming from step 2" in said
    (line,) = (line for line in said.splitlines() if "today's mhgpo:demo" in line)
    assert "optimizer.learning_rate is 0.0005, not 0.25" in line
    assert all(key in line for key in ("team_options.hits", "options.candidates", "data.train"))

    with pytest.raises(UserError, match=r"run: seed was 0 and is now 1\. Give"):
        train(run, seed=1)


def test_a_format_1_run_does_too(tmp_path, monkeypatch):
    stored = unpack_format_1(tmp_path)
    first = json.loads((stored / "overrides.json").read_text())["mhgpo"]
    before = RunFolder(stored / "mhgpo").stored()["config"]
    change_recipes(monkeypatch, CHANGES)
    assert as_stored(jaxagents.train("mhgpo:demo", stored / "mhgpo", first).config) == before


def test_another_recipe_and_a_users_own_are_compared_whole(run, tmp_path):
    own = tmp_path / "mhgpo.py"
    own.write_text(
        "from jaxagents.config.recipes import build_config\n"
        "def get_config(size): return build_config('mhgpo:demo', {'loss.kl': 0.5})"
    )
    for recipe in (f"{own}:demo", build_config("mhgpo:demo", {"loss.kl": 0.5}).to_dict()):
        with pytest.raises(UserError, match=r"loss\.kl was 0\.005 and is now 0\.5"):
            jaxagents.train(recipe, run, QUICK)
    with pytest.raises(UserError, match=r"credit\.rule was 'backward'"):
        jaxagents.train("mappo:demo", run, QUICK)


def test_an_override_is_kept_unless_nothing_was_trained_or_it_was_not_stored(run):
    assert (
        settings_to_train(RunFolder(run), "mhgpo:demo")[0].rollout.tasks == QUICK["rollout.tasks"]
    )
    stored = json.loads((run / "config.json").read_text())
    stored["config"]["data"]["eval"] = "<in memory>"
    (run / "config.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match=r"data\.eval was a list in memory"):
        train(run)
    shutil.rmtree(run / "checkpoints")
    assert settings_to_train(RunFolder(run), "mhgpo:demo")[0].rollout.tasks == 32


def test_a_comparison_does_not_pool_seeds_of_different_recipes(run, tmp_path, monkeypatch):
    stored = json.loads((run / "config.json").read_text())
    for seed in (0, 1):
        stored["config"]["loss"]["kl"] = seed
        (tmp_path / f"arm/seed-{seed}").mkdir(parents=True)
        (tmp_path / f"arm/seed-{seed}/config.json").write_text(json.dumps(stored))
    monkeypatch.setattr(runner, "_train", lambda folder, arguments: None)
    with pytest.raises(UserError, match="seeds of arm began with different settings"):
        runner.run_all([runner.Arm("arm", "mhgpo:demo")], [0, 1], tmp_path, {}, 1)
