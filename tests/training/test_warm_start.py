import json
import signal
import time

import jax
import numpy as np
import pytest

import jaxagents as ja
from jaxagents.assembly.models import Models, model_folders
from jaxagents.assembly.setup import Setup
from jaxagents.config.recipes import build_config
from jaxagents.demo.worlds.houses import MASTERS, PUPILS
from jaxagents.training.examples import checked_rows
from tests.quick import QUICK, flags, lines, start, weights


def chat(*turns):
    roles = ("user", "assistant") * len(turns)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)]}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def rows_of(source):
    config = build_config("mhgpo:demo", QUICK)
    rollouts = Setup(config).training_rollouts(Models(model_folders(config), config).chats)
    return [row() for row in checked_rows(str(source), rollouts)[0]], rollouts.vocabulary("")


def test_only_assistant_turns_are_targets(tmp_path):
    given = [chat("Bila ?", "Halak", "Domo ?", "Jorus"), chat("Bila", "pet") | {"role": "a"}]
    given[0] |= {"role": None, "tools": None}
    (two_turns, (named,)), vocabulary = rows_of(write(tmp_path / "chats.jsonl", given))
    replies = [vocabulary.decode(call.reply.ids) for call in two_turns]
    assert replies == ["Halak <|end|>", "Jorus <|end|>"]
    assert "Halak" in vocabulary.decode(two_turns[1].prompt)
    assert named.role == "a"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat("pet", "pet " * 9), "max_tokens"),
        (chat("pet " * 99, "pet"), "max_prompt_tokens"),
        (chat("pet"), "no assistant turn"),
        ({"messages": "pet"}, "messages"),
    ],
)
def test_a_bad_row_is_named_before_training(tmp_path, row, cause):
    source = write(tmp_path / "chats.jsonl", [chat("pet", "pet"), row])
    with pytest.raises(ja.UserError, match=f"line 2.*{cause}"):
        ja.train("mhgpo:demo", tmp_path / "run", QUICK | {"warm_start.source": source})
    assert not (tmp_path / "run/warm_start.jsonl").exists()


def test_another_runs_best_episodes_keep_their_ids(finished_run):
    rows, vocabulary = rows_of(finished_run)
    won = [
        [tree["calls"][index] for index in episode["calls"]]
        for file in sorted((finished_run / "episodes").iterdir())
        for tree in lines(file)
        for episode in tree["episodes"]
        if episode["outcome"] > 0 and not any("<|" in call["reply"] for call in tree["calls"])
    ]
    assert [[list(call.reply.ids) for call in row] for row in rows] == [
        [call["ids"] for call in calls if not call["cut"]] for calls in won
    ]
    assert rows[0][0].prompt[0] == vocabulary.controls["<|user|>"]


@pytest.mark.slow
def test_chats_lower_the_held_out_loss_and_resume_exactly_after_a_kill(tmp_path):
    chats = [chat(f"{pupil} {master} ?", master) for pupil in PUPILS for master in MASTERS]
    settings = {
        "warm_start.source": write(tmp_path / "train.jsonl", chats[:96]),
        "warm_start.eval": write(tmp_path / "held_out.jsonl", chats[96:]),
        "warm_start.steps": 200,
        "checkpoint.every": 20,
        "data.eval": "",
        "steps": 0,
    }
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    ja.train("mhgpo:demo", unbroken, QUICK | settings)
    log = lines(unbroken / "warm_start.jsonl")
    assert log[-1]["held_out_loss"] < log[0]["held_out_loss"] / 4
    assert "held-out loss" in (unbroken / "report.html").read_text()

    with start("train", "mhgpo:demo", "--workdir", broken, *flags(**settings)) as process:
        file = broken / "warm_start.jsonl"
        while not (file.exists() and file.read_text().count("\n") > 50):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    with start("train", "mhgpo:demo", "--workdir", broken, *flags(**settings)) as process:
        assert "Resuming the warm start" in process.stderr.read()
    assert lines(file) == log
    jax.tree.map(np.testing.assert_array_equal, weights(broken), weights(unbroken))
    assert not (broken / "warm_start").exists()
