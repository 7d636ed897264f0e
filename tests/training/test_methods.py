"""Each kind of method through the one loop: a teacher, a critic, a judge and counterfactuals."""

import json
import shutil

import jax
import numpy as np
import pytest

import jaxagents as ja
from jaxagents.cli import main
from jaxagents.runs.logs.reader import LoggedRun
from tests.quick import QUICK, flags, lines, weights
from tests.training.test_training import doors_config

# No warm start: these tests need gradients, not skill.
UNTRAINED = {
    "steps": 2,
    "warm_start.steps": 0,
    "rollout.tasks": 2,
    "data.eval_limit": 2,
    "checkpoint.every": 1,
    "loss.drop_flat": False,
    "sampler.decode_rows": [32],
    "mesh.fsdp": 1,
}


@pytest.fixture(scope="module")
def opd_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("opd") / "run"
    ja.train("opd:demo", folder, UNTRAINED | {"teacher.steps": 2})
    return folder


def test_both_stages_run_and_the_student_needs_no_teacher_afterwards(opd_run, tmp_path):
    assert [line["updates"] for line in lines(opd_run / "teacher/metrics.jsonl")] == [1, 1]
    first = lines(opd_run / "metrics.jsonl")[0]
    assert all(first[f"roles/{role}/kl"] > 0 for role in ("leader", "searcher", "answerer"))
    jax.tree.map(
        np.testing.assert_array_equal, weights(opd_run, 0), weights(opd_run / "teacher", 0)
    )
    run = shutil.copytree(opd_run, tmp_path / "run", ignore=shutil.ignore_patterns("teacher"))
    assert ja.load(run, {"mesh.fsdp": 1}).run(["where lives Bila ?"])[0].status == "done"


@pytest.mark.parametrize(
    "lost", [["checkpoints/2"], ["checkpoints", "metrics.jsonl", "teacher/checkpoints/2"]]
)
def test_a_run_resumes_in_either_stage(opd_run, lost, tmp_path):
    run = shutil.copytree(opd_run, tmp_path / "run")
    for path in (run / name for name in lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    ja.train("opd:demo", run, UNTRAINED | {"teacher.steps": 2})
    for log in ("metrics.jsonl", "teacher/metrics.jsonl"):
        assert lines(run / log) == lines(opd_run / log)


def test_a_resumed_student_keeps_the_teacher_that_it_had(tmp_path):
    expert, taught = tmp_path / "a/expert", {"credit.rule": "teacher", "data.eval": ""}

    def study(name, steps, source=expert):
        ja.train(doors_config(**taught, steps=steps), tmp_path / name, {"teacher.source": source})
        return lines(tmp_path / name / "metrics.jsonl")

    ja.train(doors_config(steps=2), expert)
    unbroken, _ = study("unbroken", 2), study("resumed", 1)
    stage_one = sum(line["tokens"] for line in lines(expert / "metrics.jsonl"))
    ja.train(doors_config(steps=4), expert, {"checkpoint.keep": 9})
    assert study("resumed", 2) == unbroken
    own = sum(line["tokens"] for line in unbroken)
    assert LoggedRun(tmp_path / "resumed").total("tokens") == stage_one + own
    with pytest.raises(ja.UserError, match=r"teacher\.source was"):
        study("resumed", 3, shutil.copytree(expert, tmp_path / "b/expert"))


def test_a_teacher_may_be_a_model_folder_or_the_start_but_must_share_the_tokenizer(
    checkpoint, tmp_path
):
    ja.train(doors_config(), tmp_path / "expert").export(tmp_path / "model")
    taught = {"credit.rule": "teacher", "credit.options.coefficient": 1.0, "loss.kl": 0}
    taught |= {"reward": lambda episode, task: 0, "data.eval": ""}
    student = ja.train(
        doors_config(**taught), tmp_path / "a", {"teacher.source": tmp_path / "model"}
    )
    assert student.ask("where") == "25"
    ja.train(doors_config(**taught, steps=1), tmp_path / "b", {"teacher.source": "start"})
    assert lines(tmp_path / "b/metrics.jsonl")[0]["grad_norm"] < 1e-4
    with pytest.raises(ja.UserError, match="another tokenizer"):
        ja.train(doors_config(**taught), tmp_path / "c", {"teacher.source": checkpoint})


@pytest.mark.parametrize("rule", ["critic", "central", "factorised", "counterfactual", "joint"])
@pytest.mark.long
def test_each_rule_teaches_both_roles_and_a_critic_can_then_be_deleted(rule, tmp_path):
    config = doors_config(**{"credit.rule": rule, "critic.learning_rate": 3e-3, "steps": 40})
    ja.train(config | {"data.eval": "", "loss.kl": 0}, tmp_path)
    critics = list(tmp_path.glob("checkpoints/*/critic*"))
    assert bool(critics) == (rule in ("critic", "central", "factorised"))
    for folder in critics:
        shutil.rmtree(folder)
    assert ja.load(tmp_path, {"mesh.fsdp": 1}, step=40).ask("where") == "25"


@pytest.mark.parametrize("rule", ["critic", "central", "factorised"])
@pytest.mark.long
def test_a_critic_learns_what_can_be_known_of_the_return(rule, tmp_path):
    """The policy stands still, and the question decides the outcome."""
    tasks = {"data.train": [ja.Task("where"), ja.Task("what")], "data.eval": "", "loss.kl": 0}
    rates = {"optimizer.learning_rate": 0, "critic.learning_rate": 3e-3, "credit.rule": rule}
    config = doors_config(reward=lambda episode, task: task.question == "where", steps=40)
    ja.train(config | tasks | rates, tmp_path)
    first, *_, last = lines(tmp_path / "metrics.jsonl")
    assert first["critic/explained"] < 0.5 < 0.8 < last["critic/explained"]


@pytest.mark.parametrize(
    "method",
    [
        {"credit.rule": "critic"},
        pytest.param(
            {"credit.rule": "central", "lora.rank": 2, "roles.first.weights": "adapter"},
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.long
def test_critics_and_adapters_are_restored_with_the_policy_on_any_mesh(method, tmp_path):
    config = doors_config(steps=4, **{"checkpoint.every": 2, "data.eval": ""}, **method)

    def from_step_2(**mesh):
        shutil.rmtree(tmp_path / "checkpoints/4", ignore_errors=True)
        ja.train(config, tmp_path, {"mesh": mesh})
        return lines(tmp_path / "metrics.jsonl")

    unbroken = from_step_2(fsdp=1)
    assert from_step_2(fsdp=1) == unbroken
    sharded = from_step_2(fsdp=2, tensor=2)[-1]
    for name in ("loss", "grad_norm", "critic/loss", "critic/grad_norm"):
        assert sharded[name] == pytest.approx(unbroken[-1][name], rel=1e-3, abs=1e-6), name


@pytest.mark.parametrize(
    "recipe",
    [
        "prompted_critic",
        "direct_answer",
        "agentflow",
        "collab_writing",
        "collab_coding",
    ],
)
@pytest.mark.long
def test_a_demo_steps_from_its_demonstrations_and_resumes_as_if_unbroken(recipe, tmp_path, request):
    if recipe == "collab_coding":
        request.getfixturevalue("bubblewrap")
    settings = UNTRAINED | {"warm_start.steps": 2}
    ja.train(f"{recipe}:demo", tmp_path, settings)
    logs = [lines(tmp_path / name) for name in ("metrics.jsonl", "evals.jsonl")]
    assert [line["updates"] for line in logs[0]] == [1, 1]
    assert {(line["n"], line["failed"]) for line in logs[1]} == {(2, 0)}
    shutil.rmtree(tmp_path / "checkpoints/2")
    ja.train(f"{recipe}:demo", tmp_path, settings)
    assert [lines(tmp_path / name) for name in ("metrics.jsonl", "evals.jsonl")] == logs


def test_search_o1_is_scored_untrained_with_its_condenser(tmp_path):
    settings = QUICK | {"steps": 0, "warm_start.steps": 20, "log.trees": 12}
    assert ja.train("search_o1:demo", tmp_path, settings).step == 0
    trees = lines(tmp_path / "eval_episodes/000000.jsonl")
    assert {call["role"] for tree in trees for call in tree["calls"]} == {"agent", "condenser"}


@pytest.mark.slow
def test_a_comparison_stops_each_run_at_its_budget_and_repeats_no_work(tmp_path, capfd):
    varied = ["--vary", "branching.group", "2", "4", "--seeds", "5"]
    words = [
        "compare",
        "mhgpo:demo",
        *varied,
        "--workdir",
        str(tmp_path),
        *flags(steps=99, token_budget=5000),
    ]
    assert main(words) == 0
    rows = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
    assert [row["arm"] for row in rows] == [f"mhgpo:demo branching.group={n}" for n in (2, 4)]
    for row, log in zip(rows, sorted(tmp_path.glob("*/seed-5/metrics.jsonl")), strict=True):
        assert row["tokens"] - lines(log)[-1]["tokens"] < 5000 <= row["tokens"]
        assert lines(log.with_name("evals.jsonl"))[-1]["step"] == len(lines(log))
    assert main(words) == 0
    again = capfd.readouterr()
    assert "s/step" not in again.err
    assert [json.loads(line)["scores"] for line in again.out.splitlines()] == [
        row["scores"] for row in rows
    ]
    assert main([*words, "--config.token_budget=1"]) != 0
    assert "is longer than was asked" in capfd.readouterr().err
