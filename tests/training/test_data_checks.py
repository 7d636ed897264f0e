"""What a run says of its data, and what it refuses, before it looks for its model."""

import json

import pytest

import jaxagents as ja
from jaxagents.assembly import builder, data_checks
from jaxagents.assembly.datasets import read_datasets
from jaxagents.assembly.setup import Setup
from jaxagents.cli import main
from jaxagents.config.recipes import build_config
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.stored_config import as_stored

SUMS = [{"question": f"{n}+1?", "answer": f"Add.\n#### {n + 1}", "level": 1} for n in range(3)]
CITIES = [{"question": "Capital of Chad?", "answer": "N'Djamena"}]
QUIZ = [{"question": "Blood?", "options": ["O", "A"], "answer": "A", "answer_idx": 1}]


class ReachedTheModelError(Exception):
    pass


@pytest.fixture(autouse=True)
def no_model(monkeypatch):
    def model_folders(*_):
        raise ReachedTheModelError

    monkeypatch.setattr(builder, "model_folders", model_folders)


@pytest.fixture
def file(tmp_path):
    def file(records, name="set.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return str(tmp_path / name)

    return file


@pytest.fixture
def train(tmp_path):
    def train(data, recipe="direct_answer:demo", **overrides):
        sets = {"data.train": data, "data.eval": ""}
        ja.train(recipe, tmp_path / "run", sets | overrides)

    return train


def test_a_run_says_once_how_each_file_was_read(file, train, capsys):
    sums, cities = file(SUMS), file(CITIES, "cities.jsonl")
    with pytest.raises(ReachedTheModelError):
        train(sums, **{"data.eval": [sums, cities]})
    said = capsys.readouterr().err
    assert said.count(f"{sums}: read 3 rows, skipped 0.") == said.count(f"{cities}: read 1") == 1
    for words in ("question from 'question'; answers from 'answer'", "Unused: 'level'."):
        assert words in said
    assert said.index("Scorer: math.") < said.index("Scorer: em.")


def test_eval_says_it_too_and_reads_no_further_than_its_limit(file, capsys):
    main(["eval", "direct_answer:demo", "--data", file(SUMS * 100), "--limit", "2"])
    said = capsys.readouterr().err
    assert said.index("read the first 2 rows") < said.index("ReachedTheModelError")


def test_a_flag_maps_a_field_to_an_item_of_a_list(file, capsys):
    flags = ["--config.data.fields.question=turns.0", "--config.data.fields.answers=turns.-1"]
    main(["eval", "direct_answer:demo", "--data", file([{"turns": ["Sky?", "Blue"]}]), *flags])
    assert "question from 'turns.0'; answers from 'turns.-1'" in capsys.readouterr().err


def test_gold_that_its_scorer_rejects_stops_the_run_with_its_row(file, train):
    games = [{"question": [1, 2, 3, 4], "answer": gold} for gold in ("1*2*3*4", "1+2+3+4")]
    with pytest.raises(ja.UserError, match=r"line 2: the gold answer '1\+2\+3\+4'.*'game24'"):
        train(file(games))


def test_the_sample_of_gold_is_seeded_and_bounded(train, monkeypatch):
    seen = []
    monkeypatch.setattr(data_checks, "score", lambda reply, *rest: seen.append(reply) or 1)
    for _ in range(2):
        with pytest.raises(ReachedTheModelError):
            train([ja.Task("q", str(n)) for n in range(1000)])
    assert seen[:200] == seen[200:]
    assert max(map(int, seen)) > 900


@pytest.mark.parametrize(
    ("records", "overrides", "message"),
    [
        (CITIES, {"data.fields.answers": ""}, "No task of .*set.jsonl has a gold answer"),
        ([{"prompt": "Go", "gold": {"path": [1]}}], {}, "'gold' holds structured gold"),
        (CITIES, {"reward_options.scorer": "choice"}, "'choice' needs choices"),
        (CITIES, {"reward_options.scorer": "maths"}, "Did you mean 'math'"),
        (SUMS, {"reward_options.metric": "em"}, "metric=em applies to no task.* by math"),
        (CITIES, {"reward_options": {"metric": "em", "scorer": "math"}}, "applies to no task"),
    ],
)
def test_a_set_that_the_reward_cannot_score_is_refused(file, train, records, overrides, message):
    with pytest.raises(ja.UserError, match=message):
        train(file(records), **overrides)


def test_a_reward_of_the_users_may_read_any_gold(file, train):
    with pytest.raises(ReachedTheModelError):
        train(file([{"prompt": "Go", "gold": {"path": [1]}}]), reward=lambda episode, task: 1)


def test_a_metric_that_applies_to_one_of_the_sets_is_taken(file, train):
    with pytest.raises(ReachedTheModelError):
        train([file(SUMS), file(CITIES, "cities.jsonl")], **{"reward_options.metric": "em"})


@pytest.mark.parametrize("recipe", ["agentflow:small", "agentflow", "search_r1:small"])
@pytest.mark.parametrize("records", [SUMS, QUIZ])
def test_a_shipped_recipe_takes_maths_and_choices(file, train, recipe, records):
    with pytest.raises(ReachedTheModelError):
        train(file(records), recipe, tools=["think"])


def test_a_range_keeps_part_of_a_generated_world(train):
    config = build_config("agentflow:small", {"data.train": "world:sums/train[48:50]"})
    assert [task.id for task in read_datasets(config.data.train, config)[0].tasks] == ["48", "49"]
    with pytest.raises(ja.UserError, match="out of range: world:sums/tune holds 100 tasks"):
        train("world:sums/tune[:101]")


def test_agentflow_small_scores_gsm8k_as_maths(real_data, capsys):
    sets = {"data.train": str(real_data / "gsm8k/test.jsonl.gz"), "data.eval": ""}
    only = {"tools": ["think"]}
    builder.check_for_training(
        Setup(build_config("agentflow:small", sets | only)), "agentflow:small", is_new=True
    )
    assert "Scorer: math." in capsys.readouterr().err


def test_a_stored_runs_metric_is_refused_only_if_it_is_given_again(file, tmp_path, monkeypatch):
    stored = json.loads(json.dumps(as_stored(build_config("search_r1:small"))))
    monkeypatch.setattr(RunFolder, "stored", lambda self: {"config": stored})
    monkeypatch.setattr(RunFolder, "step", lambda self, wanted: 0)
    with pytest.raises(ReachedTheModelError):
        ja.load(tmp_path, trust=True).evaluate(file(SUMS))
    with pytest.raises(ja.UserError, match="applies to no task"):
        ja.load(tmp_path, {"reward_options.metric": "em"}, trust=True).evaluate(file(SUMS))
