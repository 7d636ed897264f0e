"""No held-out score counts a question that the weights have seen, however they came to see it."""

import json
import shutil

import pytest

import jaxagents as ja
from jaxagents.data.seen import SeenQuestions
from tests.digits import digits_config, numbers
from tests.quick import lines

HELD_OUT = numbers(200, 212)
ONE_DEVICE = {"mesh.fsdp": 1}


def left_out(run):
    return {line["left_out"] for line in lines(run / "evals.jsonl")}


def without_a_model(config):
    return {key: value for key, value in config.items() if key != "model.name"}


@pytest.fixture(scope="module")
def trained_on_three(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held_out") / "run"
    ja.train(digits_config(**{"data.train": HELD_OUT[:3], "steps": 1}), folder)
    return folder


def test_a_run_knows_the_questions_of_all_its_ancestors_even_once_they_are_gone(
    trained_on_three, tmp_path
):
    first = shutil.copytree(trained_on_three, tmp_path / "first")
    second, third = tmp_path / "second", tmp_path / "third"
    config = without_a_model(digits_config(steps=1))
    ja.train(config | {"data.train": HELD_OUT[3:5]}, second, start_from=first)
    shutil.rmtree(first)
    ja.train(config, third, start_from=second)
    shutil.rmtree(second)
    trained = ja.train(config | {"steps": 2}, third, start_from=second)
    assert left_out(third) == {5}
    assert trained.evaluate()[0]["left_out"] == 5


def test_so_does_one_whose_role_has_another_runs_weights_or_an_export(trained_on_three, tmp_path):
    ja.load(trained_on_three, ONE_DEVICE).export(tmp_path / "exported")
    for models in (
        {"roles.agent.model": f"{trained_on_three}:1"},
        {"model.name": tmp_path / "exported"},
    ):
        (line,) = ja.Trainer.from_recipe(digits_config(**models)).evaluate()
        assert (line["n"], line["left_out"]) == (9, 3)


def test_a_warm_starts_chats_count_also_after_their_file_is_gone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prompts = [HELD_OUT[0].question, f"Question: {HELD_OUT[1].question}\nAnswer:", "9 9 9"]
    chats = [
        [{"role": "user", "content": prompt}, {"role": "assistant", "content": "9"}]
        for prompt in prompts
    ]
    file = tmp_path / "chats.jsonl"
    file.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    config = digits_config(steps=1, warm_start={"source": "chats.jsonl", "steps": 1})
    ja.train(config, "run")
    file.unlink()
    ja.train(config | {"steps": 2}, "run")
    assert left_out(tmp_path / "run") == {2}


def shows_four(rng):
    return [ja.Demonstration("agent", [HELD_OUT[rng.integers(4)].question, " answer"], "9")]


def test_a_warm_starts_function_and_a_runs_episodes_count(trained_on_three, tmp_path):
    for name, source, count in (("function", shows_four, 4), ("run", trained_on_three, 3)):
        config = digits_config(steps=0, warm_start={"source": source, "steps": 2})
        ja.train(config, tmp_path / name)
        assert left_out(tmp_path / name) == {count}


@pytest.mark.parametrize(
    ("question", "is_seen"),
    [
        ("Tom has 3.5 pies. How many has he?", True),
        ("who is ANN", True),
        ("Tom has 3.5 pies. Who is Ann?", False),
        ("Tom has 3", False),
        ("", False),
    ],
)
def test_a_question_is_seen_if_its_sentences_follow_each_other_in_a_prompt(question, is_seen):
    prompts = ["Be brief.\nTask: Tom has 3.5 pies. How many has he? Think.", "Q: Who is Ann?"]
    assert (ja.Task(question) in SeenQuestions.of_prompts(prompts)) == is_seen


@pytest.mark.parametrize("use", [ja.diagnose, lambda *run: ja.load(*run).evaluate()])
def test_tasks_that_were_a_python_list_are_asked_for_again(use, trained_on_three):
    with pytest.raises(ja.UserError, match=r"was a Python list.*--data.*name the recipe"):
        use(trained_on_three, ONE_DEVICE)
