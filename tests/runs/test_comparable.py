"""A gain, a best step and a comparison join only scores that were taken in the same way."""

import json
import random
import re
from functools import partial

import pytest

import jaxagents as ja
from jaxagents.cli import main
from jaxagents.runs.comparison.arms import compare
from jaxagents.runs.comparison.best import best_arm
from jaxagents.runs.logs.reader import LoggedRun
from jaxagents.runs.logs.scores import Evaluation
from jaxagents.runs.resume import rescoring
from tests.digits import DIGITS, digits_config, guess, higher_is_better, numbers
from tests.quick import lines
from tests.runs.report.logs import score, write_run

STILL = {"optimizer.learning_rate": 0}


@pytest.mark.parametrize("kept_in", ["a file", "a variable"])
def test_an_edit_to_what_the_reward_reads_is_no_gain(kept_in, tmp_path, monkeypatch):
    rubric, bonuses = tmp_path / "rubric", {}

    def reward(episode, task):
        bonus = float(rubric.read_text()) if kept_in == "a file" else bonuses["now"]
        return higher_is_better(episode, task) + bonus

    for steps, bonus in ((1, 0), (2, 0), (3, 5), (4, 5)):
        rubric.write_text(str(bonus))
        bonuses["now"] = bonus
        ja.train(digits_config(reward=reward, steps=steps, **STILL), tmp_path / "run")
    logged = lines(tmp_path / "run/evals.jsonl")
    before, after = (line for line in logged if line["step"] == 0)
    assert after["score"] == pytest.approx(before["score"] + 5)
    assert {line["way"] for line in logged if line["score"] > 5} == {after["way"]}
    assert [line["gain"] for line in logged if line["step"]] == [0] * 4
    assert [line["step"] for line in LoggedRun(tmp_path / "run").first_set()] == [0, 3, 4]


def test_an_edit_that_only_the_best_steps_replies_show_begins_a_new_series(tmp_path):
    top = {"prize": 1}

    def reward(episode, task):
        return top["prize"] * (episode.result == "7")

    settings = {"reward": reward, "eval.sample": False, "optimizer.learning_rate": 1e-2}
    ja.train(digits_config(steps=4, **settings), tmp_path)
    assert [line["score"] for line in lines(tmp_path / "evals.jsonl")] == [0, 1]
    top["prize"] = 0.5
    ja.train(digits_config(steps=5, **settings), tmp_path)
    assert LoggedRun(tmp_path).best_line()["score"] == 0.5


def test_an_unchanged_run_checks_only_a_sample_and_logs_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(rescoring, "SAMPLE_TASKS", 3)
    scored = []

    def reward(episode, task):
        scored.append(task.id)
        return higher_is_better(episode, task)

    ja.train(digits_config(reward=reward, steps=0), tmp_path)
    logged = lines(tmp_path / "evals.jsonl")
    scored.clear()
    ja.train(digits_config(reward=reward, steps=0), tmp_path)
    assert (len(scored), lines(tmp_path / "evals.jsonl")) == (3, logged)


async def after_a_rival(team, task):
    said = await team.ask("rival", task.question, choices=DIGITS)
    return await guess(team, ja.Task(said.text))


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        {"rollout.lag": 1},
        {"lora.rank": 2, "roles.rival.weights": "frozen"},
        {"roles.rival.weights": "earlier", "rollout.earlier_every": 3},
    ],
)
def test_the_check_raises_no_false_alarm_and_changes_no_later_step(settings, tmp_path):
    config = digits_config(team=after_a_rival, steps=4, **settings)
    config |= {"eval.every": 1, "optimizer.learning_rate": 1e-2, "branching.roles": ["agent"]}
    ja.train(config, tmp_path / "unbroken")
    for steps in (0, 2, 4):
        ja.train(config | {"steps": steps}, tmp_path / "resumed")
    assert lines(tmp_path / "resumed/evals.jsonl") == lines(tmp_path / "unbroken/evals.jsonl")


def items_with(score_of, indices=None, lost=()):
    common = {"way": "", "failed_share": 0, "failure_reward": 0}
    return [
        common | {"index": n, "measures": {"score": score_of(n)}, "excluded": n in lost}
        for n in indices or range(500)
    ]


def has_changed(score_of, stored, whole=False, lost=()):
    def evaluate(indices):
        return Evaluation({}, items_with(score_of, indices, lost), [])

    return rescoring.changed_scores(evaluate, stored, whole, seed=0) is not None


def test_noise_and_outages_are_no_change_and_a_shift_under_noise_is():
    noise = random.Random(0)
    stored = items_with(lambda n: noise.random())
    assert not has_changed(lambda n: noise.random(), stored)
    assert has_changed(lambda n: noise.random() + 0.2, stored)
    assert not has_changed(lambda n: n >= 250, items_with(lambda n: 1), lost=range(250))


def test_after_an_edit_to_the_source_a_change_in_a_single_task_shows():
    assert has_changed(lambda n: n == 499, items_with(lambda n: 0), whole=True)


def test_one_task_that_rounding_flips_once_is_no_change():
    flips = [1]
    assert not has_changed(
        lambda n: n == 499 and bool(flips and flips.pop()), items_with(lambda n: 0), whole=True
    )
    assert not flips


def with_bonus(episode, task, *, bonus=0.0, unused=0):
    return higher_is_better(episode, task) + bonus


def in_other_words(episode, task):
    return float(episode.result) / 9


async def another_team(team, task):
    return await guess(team, ja.Task(f"{task.question} pick"))


@pytest.fixture(scope="module")
def first_arm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arms") / "run"
    ja.train(digits_config(reward=with_bonus, steps=1), folder)
    return LoggedRun(folder)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"eval.sample": False}, "sampled and the other greedy"),
        ({"role.temperature": 0.5}, "another temperature"),
        ({"data.eval": numbers(300, 312)}, "other tasks"),
        ({"reward_options.bonus": 1.0}, "other rewards"),
        ({"reward": partial(with_bonus, bonus=1.0), "team": another_team}, "other rewards"),
        ({"optimizer.learning_rate": 1e-3}, None),
        ({"team": another_team}, None),
        ({"reward_options.unused": 1}, None),
        ({"reward": in_other_words}, None),
    ],
)
def test_two_arms_are_compared_only_if_they_were_scored_alike(changes, reason, first_arm, tmp_path):
    ja.train(digits_config(reward=with_bonus, steps=1) | changes, tmp_path)
    first, second = compare({"first": [first_arm], "second": [LoggedRun(tmp_path)]})
    if reason:
        assert second["versus_first"] is None
        assert reason in second["not_compared"]
    else:
        assert second["versus_first"] == pytest.approx(second["score"] - first["score"])


def test_the_best_arm_is_not_the_one_with_the_most_generous_reward(tmp_path):
    for name, bonus in (("plain", 0), ("generous", 1)):
        evals = [score(0, bonus), score(1, bonus + 0.1)]
        write_run(tmp_path / name / "seed-0", 1, evals, {"reward_options.bonus": bonus})
    with pytest.raises(ja.UserError, match=r"No arm.*options of the reward"):
        best_arm(tmp_path, "best")


def flaky(question):
    if question in ("2 0 0", "2 0 1"):
        raise ja.Outage("the service is down")


async def loses_two(team, task):
    await team.use(flaky, task.question)
    return await guess(team, task)


def test_every_place_that_shows_a_score_says_how_many_episodes_were_lost(tmp_path, capsys):
    run = tmp_path / "arm/seed-0"
    ja.train(digits_config(team=loses_two, steps=1), run)
    assert capsys.readouterr().err.count("2 episodes were lost to outages") == 2
    page = json.loads(re.search('id="data">(.*?)</script>', (run / "report.html").read_text())[1])
    assert [point[3] for point in page["scores"][0]["points"]] == ["2 episodes lost"] * 2
    assert compare({"arm": [LoggedRun(run)]})[0]["excluded"] == 4

    files = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for file in files:
        file.write_text("question,answer\n2 0 0,x\n3 0 0,x\n3 0 1,x\n")
    assert main(["eval", str(tmp_path), "--data", *map(str, files), "--config.mesh.fsdp=1"]) == 0
    out, err = capsys.readouterr()
    assert [json.loads(line)["excluded"] for line in out.splitlines()] == [1, 1]
    assert "in which 2 episodes were lost" in err
    assert re.search(r"Macro mean +2 ", err)
