"""Roles on models of their own."""

import filecmp
import json
import shutil
import signal
import time

import numpy as np
import pytest

import jaxagents as ja
from jaxagents.cli import main
from jaxagents.text.vocabulary import Vocabulary
from tests.checkpoints import reference_logits, reference_model, write_checkpoint
from tests.logs import prompt_of
from tests.paper_models import MODEL_OF
from tests.quick import lines, start, write_tasks

RECIPE = """
import jaxagents as ja

async def relay(team, task):
    note = await team.ask("first", task.question, choices=["who", "what", "where"])
    return await team.ask("second", "say ", note)

def by_chance(episode, task):
    return sum(sum(call.reply.ids) for call in episode.calls) % 5

def get_config():
    return {
        "team": relay,
        "reward": by_chance,
        "model.name": "tiny",
        "data.train": "TASKS",
        "role": {"max_prompt_tokens": 44, "max_tokens": 4},
        "rollout.tasks": 2,
        "sampler": {"decode_rows": [8], "prefill_tokens": [64], "pool_tokens": 512},
        "learner.pack_tokens": [64],
        "optimizer.learning_rate": 0.01,
        "checkpoint.every": 2,
        "log.episodes_every": 1,
        "steps": 2,
        "mesh.fsdp": 1,
    }
"""


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    (folder / "tasks.csv").write_text("question,answer\nwho,a\nwhere,b\n")
    (folder / "relay.py").write_text(RECIPE.replace("TASKS", str(folder / "tasks.csv")))
    return str(folder / "relay.py")


def logits(folder):
    return reference_logits(reference_model(folder), [7, 8, 9, 10])


def exported(run, role, out, step=None):
    ja.load(run, {"mesh.fsdp": 1}, step=step).export(out, role=role)
    return out


@pytest.mark.long
def test_two_tokenizers_train_survive_a_kill_and_export(recipe, checkpoint, tmp_path):
    model = shutil.copytree(checkpoint, tmp_path / "model")
    settings = {"roles.second.model": str(model), "steps": 30}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    ja.train(recipe, whole, settings)
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    with start("train", recipe, "--workdir", broken, *flags) as process:
        while not (broken / "checkpoints/4").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
    assert ja.load(broken).step < 30
    shutil.rmtree(model)  # The run holds all that it needs.
    assert isinstance(ja.train(recipe, broken, settings).ask("who").text, str)
    assert lines(whole / "metrics.jsonl") == lines(broken / "metrics.jsonl")
    assert max(line["log_prob_gap/max"] for line in lines(whole / "metrics.jsonl")) < 1e-3
    for role in ("policy", "second"):
        ends = [
            logits(exported(run, role, tmp_path / f"{run.name}-{role}")) for run in (whole, broken)
        ]
        np.testing.assert_array_equal(*ends)
        assert np.abs(ends[0] - logits(exported(whole, role, tmp_path / role, 0))).max() > 0.1
    np.testing.assert_array_equal(logits(tmp_path / "second"), logits(checkpoint))
    with pytest.raises(ja.UserError, match=r"\['second'\] have weights of their own"):
        ja.load(whole).export(tmp_path / "which")
    with pytest.raises(ja.UserError, match=r"did not store .* roles\.second\.model"):
        ja.load(whole, {"roles.second.model": str(checkpoint)}).ask("who")

    for tree in lines(whole / "episodes/000001.jsonl"):
        for call in (call for call in tree["calls"] if call["role"] == "second"):
            note = tree["calls"][call["parents"][0]]["reply"]
            assert f"<|im_start|>user\nsay {note}<|im_end|>" in prompt_of(tree, call)
    assert "roles.second.model" in (whole / "report.html").read_text()


async def echo(team, task):
    return await team.ask("second", await team.ask("first", task.question))


def test_a_reply_passes_as_ids_where_tokenizers_agree(recipe, checkpoint, tmp_path):
    other = write_checkpoint(tmp_path / "other", "mistral")
    settings = {"team": echo, "model.name": str(checkpoint), "role.ignore_eos": True}
    settings["roles.second"] = {"model": str(other), "weights": "frozen", "max_prompt_tokens": 60}
    settings |= {"roles.second.temperature": 0, "eval.sample": True}
    trained = ja.train(recipe, tmp_path / "run", settings)
    vocabulary, changed = Vocabulary(other), 0
    for episode in trained.run([f"q{n}" for n in range(6)]):
        first, second = episode.calls
        if vocabulary.control_ids.isdisjoint(ids := first.reply.ids):
            assert second.prompt[6 : 6 + len(ids)] == ids
            changed += tuple(vocabulary.encode(first.reply.text)) != ids
        expected = reference_logits(reference_model(other), second.prompt)[-1]
        assert second.reply.ids[0] == expected[: vocabulary.size].argmax()
    assert changed
    assert [p.name for p in (tmp_path / "run/checkpoints/2").glob("*@*")] == []


@pytest.mark.long
def test_adapters_and_rates_of_their_own(recipe, checkpoint):
    settings = {"lora.rank": 2, "optimizer.learning_rate": 1e-3, "rollout.lag": 1}
    settings["roles.second"] = {
        "model": str(checkpoint),
        "weights": "adapter",
        "learning_rate": 0.02,
    }
    trainer = ja.Trainer.from_recipe(recipe, settings)
    trainer.take_step()
    trainer.pipeline.cancel()
    # Adam's first step is as large as the rate, and B starts from zero.
    sizes = {
        name: np.abs(s.params["layers"]["v_b"]).max() for name, s in trainer.state.trained.items()
    }
    assert sizes == pytest.approx({"policy": 1e-3, "adapter-second@second": 0.02}, rel=1e-3)


def test_a_teacher_of_another_family_scores_as_transformers_does(recipe, checkpoint, tmp_path):
    teacher = write_checkpoint(tmp_path / "teacher", "qwen3_5")
    settings = {"teacher.source": str(teacher), "loss.anchor": "teacher", "loss.kl": 0}
    settings["roles.second"] = {"model": str(checkpoint), "credit": "teacher", "kl": 0.1}
    trainer = ja.Trainer.from_recipe(recipe, settings)
    batch = trainer.annotate(trainer.roll_out())
    assert {call.role for call in batch.teacher} == {"second"}
    for call, scores in batch.teacher.items():
        rows = reference_logits(reference_model(teacher), call.prompt)[
            -1, : Vocabulary(teacher).size
        ]
        assert scores[0] == pytest.approx(
            rows[call.reply.ids[0]] - np.logaddexp.reduce(rows), abs=1e-4
        )
    assert trainer.update(batch, trainer.credit(batch))["roles/second/kl"] > 0.1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"roles.first.learning_rate": 0.1}, "shares its weights with every role"),
        ({"roles.third.model": "M", "roles.third.learning_rate": 0.1}, "weights with 'second'"),
        ({"credit.rule": "critic"}, "critic cannot read the calls of 'second'"),
        (
            {"credit.rule": "teacher", "teacher.source": "tiny"},
            "another tokenizer than the student",
        ),
        ({"roles.first.model": "./nowhere"}, "does not exist"),
    ],
)
def test_what_cannot_work_is_refused(recipe, checkpoint, settings, cause):
    given = {k: str(checkpoint) if v == "M" else v for k, v in settings.items()}
    with pytest.raises(ja.UserError, match=cause):
        ja.Trainer.from_recipe(recipe, {"roles.second.model": str(checkpoint)} | given)


def test_a_plan_counts_every_model_and_shares_the_pool_out_by_need(tmp_path, capsys):
    for name in ("0.6b", "mhgpo"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(MODEL_OF[name]))
    small, large = str(tmp_path / "0.6b"), str(tmp_path / "mhgpo")

    def plan(**settings):
        flags = [f"--config.{key}={value}" for key, value in settings.items()]
        assert (
            main(["plan", "direct_answer", f"--config.model.name={small}", "--devices=1", *flags])
            == 0
        )
        return json.loads(capsys.readouterr().out)

    limits = {"role.max_prompt_tokens": 900, "role.max_tokens": 100}
    own = {"model": large, "weights": "frozen", "max_prompt_tokens": 2900}
    both = plan(**limits, **{f"roles.executor.{key}": value for key, value in own.items()})
    assert both["always"]["frozen_sampler"] == 14.96
    pools = [both["models"][name]["pool_tokens"] for name in (small, large)]
    assert pools[1] / pools[0] == pytest.approx(3, rel=0.03)
    kv = (28 * pools[0] + 32 * pools[1]) * 2 * 2 * 8 * 128
    assert both["rollout"]["kv_pool"] == pytest.approx(kv / 2**30, abs=0.01)
    assert 0.8 * 59 < both["peak_gb"] < 59
    taught = plan(**{"credit.rule": "teacher", "teacher.source": large, "loss.kl": 0})
    assert taught["always"]["fixed_models"] == 14.96


@pytest.mark.slow
def test_smollm2_135m_rewrites_for_a_frozen_360m(tmp_path):
    settings = {
        **{"data.train": str(write_tasks(tmp_path / "tasks.jsonl", "train", 4)), "data.eval": ""},
        **{"steps": 2, "rollout.tasks": 1, "checkpoint.every": 1, "checkpoint.keep": 1},
        **{"roles.answerer.model": "HuggingFaceTB/SmolLM2-360M-Instruct", "mesh.fsdp": 1},
        **{f"roles.{role}.weights": "frozen" for role in ("reranker", "answerer")},
        **{f"roles.{role}.max_tokens": 8 for role in ("rewriter", "answerer")},
        **{
            "sampler.decode_rows": [4],
            "sampler.prefill_tokens": [128],
            "sampler.pool_tokens": 2048,
        },
        **{"branching.rule": "fof", "branching.group": 2},
        **{"loss.entropy": 0.01, "loss.drop_flat": False, "data.encoder": "", "loss.kl": 0},
    }
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    with start("train", "mhgpo:small", "--workdir", broken, *flags, "--config.steps=99") as process:
        while not (broken / "checkpoints/1").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    settings["steps"] = ja.load(broken).step + 1
    for run in (whole, broken):
        ja.train("mhgpo:small", run, settings).export(tmp_path / f"{run.name}-out")
    assert lines(whole / "metrics.jsonl") == lines(broken / "metrics.jsonl")
    assert all(line["roles/rewriter/trained_tokens"] for line in lines(whole / "metrics.jsonl"))
    files = [tmp_path / f"{run.name}-out/model.safetensors" for run in (whole, broken)]
    assert filecmp.cmp(*files, shallow=False)
    assert reference_model(tmp_path / "whole-out").config.hidden_size == 576
    assert reference_model(exported(whole, "answerer", tmp_path / "big")).config.hidden_size == 960
    shutil.rmtree(tmp_path)  # It holds 9 GB.
