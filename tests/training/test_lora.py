import shutil

import jax
import numpy as np
import pytest

import jaxagents as ja
from jaxagents.cli import main
from jaxagents.config.recipes import build_config
from jaxagents.models.lora import merged
from tests.checkpoints import reference_logits, reference_model
from tests.quick import lines

ROLES = ("shared", "own/er", "still")


async def relay(team, task):
    return [await team.ask(role, "Go") for role in ROLES]


def low_ids(episode, task):
    return -np.mean([reply.ids[0] for reply in episode.result])


def config(checkpoint, **overrides):
    return {
        "model.name": str(checkpoint),
        "lora": {"rank": 2, "alpha": 6},
        "team": relay,
        "reward": low_ids,
        "data.train": [ja.Task("q")],
        "role": {"max_prompt_tokens": 56, "max_tokens": 4, "temperature": 0.7},
        "roles": {"own/er": {"weights": "adapter"}, "still": {"weights": "frozen"}},
        "sampler": {"decode_rows": [32], "prefill_tokens": [64]},
        "learner.pack_tokens": [128],
        "loss.kl": 0.1,
        "optimizer.learning_rate": 1e-2,
        "rollout.tasks": 2,
        "steps": 4,
        "checkpoint.every": 2,
        "mesh": {"fsdp": 2, "tensor": 1},
    } | overrides


@pytest.fixture(scope="module")
def run(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora") / "run"
    ja.train(config(checkpoint), folder)
    return folder, ja.Trainer.from_recipe(config(checkpoint))


def test_the_worked_merge():
    adapter = {"layers": {"q_a": np.array([[[1.0, 2]]]), "q_b": np.array([[[3.0], [4]]])}}
    whole = merged({"layers": {"q": np.eye(2)[None]}}, adapter, scale=2 / 1)
    assert whole["layers"]["q"].tolist() == [[[7, 12], [8, 17]]]


def test_adapters_start_at_the_reference_and_share_one_base(run):
    folder, trainer = run
    first, *_, last = lines(folder / "metrics.jsonl")
    for role in ROLES[:2]:
        assert first[f"roles/{role}/kl"] < 1e-9 < 1e-3 < last[f"roles/{role}/kl"]
    assert last["log_prob_gap/max"] < 1e-3
    weights = trainer.pipeline.latest_engine(trainer.state)._replicas[0].weights
    assert len(weights) == 3
    assert len({id(one.params["layers"][0]["q"]) for one in weights.values()}) == 1
    assert trainer._fixed._start_scorers[""].args[0] is trainer._fixed.bases[""]
    assert {
        leaf.shape[1:].count(2) for leaf in jax.tree.leaves(trainer.state.trained["policy"].params)
    } == {1}


@pytest.mark.parametrize("role", ROLES)
def test_exports_give_the_log_probs_that_each_role_samples_with(run, checkpoint, role, tmp_path):
    from peft import PeftModel

    trained = ja.load(run[0], {"mesh.fsdp": 1})
    (call,) = trained.run(["q"])[0].calls_of(role)
    whose = "policy" if role == "shared" else role
    trained.export(tmp_path / "whole", role=whose)
    models = [reference_model(tmp_path / "whole"), reference_model(checkpoint)]
    if role != "still":
        assert (
            main(["export", str(run[0]), str(tmp_path / "lora"), "--role", whose, "--adapter"]) == 0
        )
        assert log_prob(models[1], call) != pytest.approx(call.log_probs[0], abs=1e-2)
        models[1] = PeftModel.from_pretrained(models[1], tmp_path / "lora")
    assert [log_prob(model, call) for model in models] == pytest.approx(
        [call.log_probs[0]] * 2, abs=1e-4
    )


def log_prob(model, call):
    logits = reference_logits(model, call.prompt)[-1, :-4]
    return float(jax.nn.log_softmax(logits)[call.reply.ids[0]])


def test_a_resumed_run_keeps_its_reference_and_adapters(run, checkpoint, tmp_path):
    copy = shutil.copytree(run[0], tmp_path / "run")
    shutil.rmtree(copy / "checkpoints/4")
    ja.train(config(checkpoint), copy)
    assert lines(copy / "metrics.jsonl") == lines(run[0] / "metrics.jsonl")


def test_an_unclear_export_or_config_is_refused(run, checkpoint, finished_run, tmp_path):
    with pytest.raises(ja.UserError, match="Name a role"):
        ja.load(run[0]).export(tmp_path / "a")
    with pytest.raises(ja.UserError, match="Did you mean 'still'"):
        ja.load(run[0]).export(tmp_path / "a", role="stil")
    with pytest.raises(ja.UserError, match="no adapter"):
        ja.load(finished_run).export(tmp_path / "a", adapter=True)
    with pytest.raises(ja.UserError, match=r"lora\.rank must be above zero"):
        build_config(config(checkpoint, lora={}))
