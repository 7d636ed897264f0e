"""Refills, curricula, games, and starting from another run."""

import json
import runpy
import shutil
from collections import Counter

import jax
import numpy as np
import pytest

import jaxagents as ja
from jaxagents.data.mixing import Curriculum
from tests.quick import lines, weights
from tests.runs.test_resume import assert_same_run
from tests.training.test_training import ROOT, doors_config

NIM = {"mesh.fsdp": 1, "rollout.tasks": 4, "data.eval": "", "steps": 5}


def only_doors_pay(episode, task):
    return int(episode.result) * (task.question == "where")


def test_a_refill_fills_the_batch_with_varied_trees_and_resumes_exactly(tmp_path):
    tasks = [ja.Task(question) for question in ("where", "what", "what")]
    config = doors_config(reward=only_doors_pay, steps=4)
    config |= {"data": {"train": tasks, "eval": ""}, "rollout": {"tasks": 3, "refill": True}}
    del config["data.train"], config["data.eval"]
    ja.train(config, tmp_path / "unbroken", {"log.episodes_every": 1})
    for steps in (2, 4):
        ja.train(config, tmp_path / "broken", {"log.episodes_every": 1, "steps": steps})
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    for line in lines(tmp_path / "broken/metrics.jsonl"):
        assert (line["trees_kept"], line["roles/first/flat_groups"]) == (3, 0)
        assert line["episodes"] >= 3 * 3 * 4
    trees = lines(tmp_path / "broken/episodes/000004.jsonl")
    assert [tree["task"]["question"] for tree in trees] == ["where"] * 3

    limited = ja.Trainer.from_recipe(config, {"rollout.refill_rounds": 1}).take_step().metrics
    assert (limited["episodes"], limited["trees_kept"]) == (2 * 3 * 4, 2)


def test_a_curriculum_follows_its_weights_from_any_step():
    def stream():
        sets = [[ja.Task(name, id=str(n)) for n in range(5)] for name in "ab"]
        return Curriculum(sets, lambda step: [4 - step, step] if step < 4 else [0, 1], 0)

    batches = list(map(stream().batch, range(5), [4] * 5))
    assert [Counter(task.question for task in some)["b"] for some in batches] == [1, 2, 3, 4, 4]
    assert stream().batch(3, 4) == batches[3]
    seen = [task.id for some in batches for task in some if task.question == "b"]
    assert len(set(seen[:5])) == len(set(seen[5:10])) == 5


@pytest.mark.long
def test_an_earlier_rival_is_renewed_on_time_and_resumes_exactly(tmp_path):
    own = NIM | {"roles.rival.weights": "earlier", "rollout.earlier_every": 2}
    trainer, same = ja.Trainer.from_recipe("selfplay:demo", own), []
    for _ in range(4):
        metrics = trainer.take_step().metrics
        pairs = (trainer.state.snapshots["earlier"], trainer.state.trained["policy"].params)
        same.append(jax.tree.all(jax.tree.map(np.array_equal, *pairs)))
    assert same == [False, True, False, True]
    assert metrics["roles/player/outcome"] + metrics["roles/rival/outcome"] == 1
    assert metrics["roles/player/valid"] == metrics["roles/rival/valid"] == 1
    assert "roles/rival/trained_tokens" not in metrics

    ja.train("selfplay:demo", tmp_path / "unbroken", own)
    for steps in (3, 5):
        team = ja.train("selfplay:demo", tmp_path / "broken", own | {"steps": steps})
    assert team.ask(ja.Task("game", info={"stones": 1, "first": 1})) == "rival"
    jax.tree.map(np.testing.assert_array_equal, *map(weights, tmp_path.iterdir()))


@pytest.mark.slow
def test_self_play_beats_a_random_player(tmp_path):
    ja.train("selfplay:demo", tmp_path, {"mesh.fsdp": 1, "steps": 20})
    assert lines(tmp_path / "evals.jsonl")[-1]["gain"] > 0.2


@pytest.mark.slow
def test_smollm2_trains_on_a_real_textarena_game(smollm):
    config = runpy.run_path(str(ROOT / "examples/textarena_game.py"))["get_config"]()
    result = ja.Trainer.from_recipe(config, {"mesh.fsdp": 1, "rollout.tasks": 1}).take_step()
    (tree,) = result.trees
    assert all(5 <= len(episode.calls) <= 9 for episode in tree.episodes)
    assert {sum(episode.reward.outcomes.values()) for episode in tree.episodes} == {0}
    assert result.metrics["failed"] == 0 < result.metrics["grad_norm"]


def test_a_run_starts_from_anothers_step_and_outlives_it(finished_run, tmp_path):
    source, own = shutil.copytree(finished_run, tmp_path / "source"), tmp_path / "own"
    config = doors_config(steps=1, **{"eval.samples": 1})
    ja.train(config, own, start_from=f"{source}:2")
    jax.tree.map(np.testing.assert_array_equal, weights(own, 0), weights(source, 2))
    assert json.loads((own / "config.json").read_text())["config"]["model"]["name"].endswith(
        "source:2"
    )
    with pytest.raises(ja.UserError, match=r"model\.name"):
        ja.train(config, own, {"steps": 2}, start_from=f"{source}:4")
    with pytest.raises(ja.UserError, match="step 3"):
        ja.train(config, tmp_path / "other", start_from=f"{source}:3")
    shutil.rmtree(source)
    assert ja.train(config, own, {"steps": 2}, start_from=f"{source}:2").step == 2
