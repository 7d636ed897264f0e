import asyncio
import json
import runpy
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from threading import Timer

import jax
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import jaxagents as ja
from jaxagents.cli import main
from jaxagents.demo.worlds import world_tasks
from tests.cli.test_indexes import serving
from tests.data.prepared_tfds import prepare_tfds
from tests.logs import prompt_of
from tests.quick import lines, train, weights, write_tasks

ROOT = Path(__file__).parents[2]
ROLES = ("rewriter", "reranker", "answerer")


async def two_doors(team, task):
    first = await team.ask("first", task.question, " pick", choices=["1", "2", "3"])
    second = await team.ask("second", task.question, " answer", choices=["4", "5", "6"])
    return first.text + second.text


def doors_config(**overrides):
    return {
        "model.name": "tiny",
        "team": two_doors,
        "data.train": [ja.Task("where", "25")],
        "data.eval": [ja.Task("what", "25")],
        "role": {"max_prompt_tokens": 56, "max_tokens": 8},
        "sampler": {"decode_rows": [32], "prefill_tokens": [64]},
        "learner.pack_tokens": [64],
        "optimizer.learning_rate": 1e-3,
        "eval.samples": 200,
        "steps": 25,
        "mesh.fsdp": 1,
    } | overrides


def test_a_run_logs_each_role_and_the_trainer_agrees_with_the_sampler(finished_run):
    metrics = lines(finished_run / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2, 3, 4]
    for line in metrics:
        assert line["log_prob_gap/max"] < 1e-3
        assert 0 < line["reward/recall"] < 1
        for role in ROLES:
            for name in ("entropy", "reply_tokens", "valid", "flat_groups", "trained_tokens"):
                assert line[f"roles/{role}/{name}"] > 0
    assert metrics[0]["roles/answerer/kl"] < 1e-9 < metrics[-1]["roles/answerer/kl"]
    assert [line["step"] for line in lines(finished_run / "evals.jsonl")] == [0, 2, 4]


def test_tensorboard_gets_each_steps_metrics(finished_run):
    (file,) = (finished_run / "tensorboard").iterdir()
    data, rewards = file.read_bytes(), {}
    while data:  # A record is its length, a checksum, an event and another checksum.
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        for value in event.summary.value:
            if value.tag == "reward":
                rewards[event.step] = value.simple_value
    logged = lines(finished_run / "metrics.jsonl")
    assert rewards == pytest.approx({line["step"]: line["reward"] for line in logged})


def test_saved_episodes_show_who_got_the_credit(finished_run):
    tree = lines(finished_run / "episodes/000002.jsonl")[0]
    rewriter, reranker, _ = (tree["calls"][n] for n in tree["episodes"][0]["calls"])
    assert tree["calls"][reranker["parents"][0]] == rewriter
    assert rewriter["reward"] == tree["episodes"][0]["outcome"]
    search = tree["tools"][tree["episodes"][0]["tools"][0]]
    assert search["result"][0]["text"] in prompt_of(tree, reranker)


@pytest.mark.parametrize("rule", ["is", "fof_os", "rr"])
def test_every_branching_rule_trains_every_role(rule, tmp_path):
    train(tmp_path, steps=1, **{"branching.rule": rule, "data.eval": "", "role.temperature": 0.5})
    (line,) = lines(tmp_path / "metrics.jsonl")
    assert all(line[f"roles/{role}/trained_tokens"] for role in ROLES)
    assert line["log_prob_gap/max"] < 1e-3


def test_both_roles_learn_from_the_outcome_inside_a_running_event_loop(tmp_path):
    async def notebook_cell():
        return ja.train(doors_config(), tmp_path).ask("where")

    assert asyncio.run(notebook_cell()) == "25"
    before, after = lines(tmp_path / "evals.jsonl")
    assert before["score"] < 0.3 < 0.8 < after["score"]
    assert ja.load(tmp_path, {"mesh.fsdp": 1}).ask("where") == "25"


def test_a_credit_rule_of_one_function(tmp_path):
    def avoid_the_answer(batch):
        return {
            call: (call.reply.text in ("3", "4")) - 0.5
            for tree in batch.trees
            for call in tree.calls
        }

    trained = ja.train(doors_config(**{"credit.rule": avoid_the_answer}), tmp_path)
    assert trained.ask("where") == "34"


def test_a_frozen_role_never_moves(tmp_path):
    config = doors_config(**{"roles.first.weights": "frozen", "log.episodes_every": 1, "steps": 8})
    ja.train(config, tmp_path)
    seen = {"first": {}, "second": {}}
    for file in (tmp_path / "episodes").iterdir():
        for call in (call for tree in lines(file) for call in tree["calls"]):
            seen[call["role"]].setdefault(call["reply"], set()).add(call["log_probs"][0])
    assert {len(values) for values in seen["first"].values()} == {1}
    assert max(len(values) for values in seen["second"].values()) > 4


def test_a_batch_with_nothing_to_train_is_counted_and_changes_nothing(tmp_path):
    config = doors_config(steps=2, reward=lambda episode, task: 0.35, **{"loss.kl": 0})
    ja.train(config, tmp_path)
    assert [line["empty_batch"] for line in lines(tmp_path / "metrics.jsonl")] == [1, 1]
    jax.tree.map(np.testing.assert_array_equal, weights(tmp_path, 0), weights(tmp_path, 2))
    with pytest.raises(ja.UserError, match="Pass it again"):
        ja.load(tmp_path).evaluate([ja.Task("q")])


def test_the_readme_example_trains_and_its_run_loads_by_itself(checkpoint, tmp_path, monkeypatch):
    example = ROOT / "examples/slogans.py"
    assert example.read_text() in (ROOT / "README.md").read_text()
    assert len(example.read_text().splitlines()) <= 30
    small, real_train = {"model.name": checkpoint, "mesh.fsdp": 1, "steps": 2}, ja.train
    monkeypatch.setattr(ja, "train", lambda *args: real_train(*args, small), raising=False)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example), run_name="__main__")
    for line in lines(tmp_path / "runs/slogans/metrics.jsonl"):
        assert min(line["grad_norm"], line["roles/writer/trained_tokens"]) > 0
    assert isinstance(ja.load("runs/slogans", {"mesh.fsdp": 1}).ask("florist"), ja.Reply)


def test_a_data_set_prepared_with_tfds_trains_mixed_with_a_file(tmp_path, monkeypatch, capsys):
    tasks = [replace(task, evidence=()) for task in world_tasks("train")[:12]]
    source = prepare_tfds(tmp_path / "tfds", {"train": tasks})
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    file = write_tasks(tmp_path / "leak.jsonl", "test", 6)
    data = {"data.train": [f"{source}:train", file], "data.weights": [3, 1], "log.trees": 8}
    train(tmp_path / "run", steps=1, **data)
    asked = [tree["task"]["id"] for tree in lines(tmp_path / "run/episodes/000001.jsonl")]
    assert sum(name in {task.id for task in world_tasks("train")} for name in asked) == 6
    assert lines(tmp_path / "run/metrics.jsonl")[0]["updates"] == 1
    assert "without 6 questions that are in the training data" in capsys.readouterr().err


def test_training_survives_a_restart_of_the_index_server(tmp_path):
    data, index = write_tasks(tmp_path / "tasks.jsonl", "train", 576), tmp_path / "index"
    assert main(["index", str(data), "--out", str(index)]) == 0
    with ExitStack() as first, ExitStack() as second:
        url = first.enter_context(serving(index, 0))
        port = int(url.rsplit(":", 1)[1].partition("/")[0])
        # The next step's searches begin while nothing is listening.
        restart = Timer(1, lambda: second.enter_context(serving(index, port)))

        def kill_after_step_1(metrics):
            if metrics["step"] == 1:
                first.close()
                restart.start()

        train(tmp_path / "served", kill_after_step_1, **{"data.corpus": url, "data.eval": ""})
        restart.join()
    train(tmp_path / "local", **{"data.corpus": str(index), "data.eval": ""})
    assert lines(tmp_path / "served/metrics.jsonl") == lines(tmp_path / "local/metrics.jsonl")


def test_a_chosen_step_is_profiled_without_the_tracer_of_python_calls(tmp_path):
    ja.train(doors_config(steps=2, **{"log.profile_steps": [2]}), tmp_path)
    [file] = tmp_path.glob("profile/**/*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(file)).planes
    names = {event.name for plane in planes for line in plane.lines for event in line.events}
    assert any(name.startswith("PjitFunction") for name in names)
    assert not any(name.startswith("$") for name in names)  # That tracer's names start so.
    assert json.loads((tmp_path / "config.json").read_text())["format"] == 3


async def with_options(team, task, *, table, door=None):
    return await team.ask("first", table["main.py"], choices=[door or "1", "2"])


def test_options_and_prompts_are_stored_as_they_were_or_asked_for_again(tmp_path):
    options, system = {"table": {"main.py": "x", "empty": {}}, "door": b"3"}, "Edit main.py: now"
    own = {"team_options": options, "role.system": system, "data.eval": ""}
    ja.train(doors_config(team=with_options, steps=0, **own), tmp_path)
    with pytest.raises(ja.UserError, match=r"team_options\.door is not JSON"):
        ja.load(tmp_path).ask("q")
    config = ja.load(tmp_path).config
    assert (config.team_options.table, config.role.system) == (options["table"], system)


def test_a_run_that_failed_before_its_first_step_starts_again(tmp_path):
    with pytest.raises(ja.UserError, match="ZeroDivisionError"):
        ja.train(doors_config(reward=lambda episode, task: 1 / 0), tmp_path)
    assert ja.train(doors_config(steps=1), tmp_path).step == 1
