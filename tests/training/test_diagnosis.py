"""Teams whose answers are known."""

import json

import numpy as np
import pytest

import jaxagents as ja
from jaxagents.cli import main
from jaxagents.credit.influence import gain_of_the_best, variance_between
from jaxagents.runs.logs import signs
from tests.quick import lines
from tests.training.test_training import doors_config

TASKS = [ja.Task(f"{a} {b}", "2") for a in "0123456789" for b in "0123456789"]
DOORS = ["1", "2", "3"]


async def advised(team, task):
    await team.ask("adviser", task.question, " plan", choices=["4", "5", "6"])
    return await team.ask("chooser", task.question, " pick", choices=DOORS)


async def relay(team, task):
    """A high temperature makes each a fair coin."""
    turns = [await team.ask(role, task.question, choices=["0", "1"]) for role in "abb"]
    return sum(weight * int(one.text) for weight, one in zip((2, 1, 1), turns, strict=True))


def as_it_is(episode, task):
    return episode.result


def any_but_the_gold(episode, task):
    return episode.result.text == "3"


def config(**changes):
    own = {"team": advised, "data.train": TASKS[:70], "data.eval": TASKS[70:], "eval.samples": 2}
    return doors_config(**own | {"steps": 14, "optimizer.learning_rate": 5e-4} | changes)


def by_role(diagnosis):
    return {row["role"]: row for row in diagnosis["roles"]}


def test_the_estimates_are_unbiased_under_noisy_continuations():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(20_000, 4, 4)) + rng.normal(size=(20_000, 1, 4))
    assert np.mean([gain_of_the_best(table) for table in noise]) == pytest.approx(0, abs=0.01)
    tables = noise + 0.5 * rng.normal(size=(20_000, 4, 1))
    assert np.mean([variance_between(table) for table in tables]) == pytest.approx(0.25, abs=0.01)


@pytest.mark.long
def test_an_untrained_teams_shares_of_the_variance_are_found():
    own = config(team=relay, reward=as_it_is, **{"role.temperature": 1000.0, "data.train": TASKS})
    a, b = by_role(ja.diagnose(own)).values()
    # The variances are 1 and twice 1/4. The best of four coins is heads 15 times in 16.
    for row, influence, headroom in ((a, 2 / 3, 2 * 7 / 16), (b, 1 / 3, 7 / 16)):
        assert abs(row["influence"] - influence) < 1.5 * row["influence_ci"] < 0.2
        assert abs(row["headroom"] - headroom) < 1.5 * row["headroom_ci"] < 0.2
        assert (row["contribution"], row["healthy"]) == (None, True)


@pytest.mark.slow
def test_an_ignored_role_is_told_from_a_decisive_one(tmp_path, capsys):
    adviser, chooser = by_role(ja.diagnose(config())).values()
    assert (adviser["influence"], adviser["headroom"]) == (0, 0)
    assert "no influence" in adviser["verdict"]
    assert abs(chooser["influence"] - 1) < 1.5 * chooser["influence_ci"]
    assert chooser["verdict"].startswith("It can learn")

    ja.train(config(), tmp_path)
    found = ja.diagnose(tmp_path, data=TASKS[70:])
    adviser, chooser = by_role(found).values()
    assert (adviser["contribution"], "learned nothing" in adviser["verdict"]) == (0, True)
    assert (chooser["contribution"] > 0.4, chooser["healthy"]) == (True, True)
    assert main(["report", str(tmp_path)]) == 0
    assert adviser["verdict"] in (tmp_path / "report.html").read_text()


@pytest.mark.long
def test_a_hacked_reward_is_named_in_training_and_in_the_diagnosis(tmp_path, capsys):
    ja.train(config(reward=any_but_the_gold, steps=20), tmp_path)
    said = capsys.readouterr().err
    assert said.count("but em on tasks fell from") == 1
    assert said.count("The replies of 'chooser' have collapsed to one text") == 1
    assert "gaming its reward" in " ".join(ja.diagnose(tmp_path, data=TASKS[:4])["warnings"])


def test_a_sign_must_show_at_two_evaluations_running(tmp_path, capsys, monkeypatch):
    def found(run, step):
        return {name: name for name, steps in (("once", [1]), ("twice", [1, 2])) if step in steps}

    monkeypatch.setattr(signs, "warnings_so_far", found)
    ja.train(config(steps=3, **{"eval.every": 1}), tmp_path)
    said = capsys.readouterr().err
    assert ("Warning: once" in said, "Warning: twice" in said) == (False, True)


def test_a_role_whose_groups_stay_flat_is_named(tmp_path, capsys):
    ja.train(config(reward=lambda episode, task: 0.5, steps=11), tmp_path)
    assert capsys.readouterr().err.count("No group of 'chooser' has had any variance") == 1


def test_a_part_that_stays_at_zero_is_named_only_if_the_score_rises():
    def line(score):
        return {"dataset": "dev", "score": score, "score_se": 0.03, "em": 0, "em_se": 0}

    ((_, text),) = signs.of_scores([line(0.09), line(1.0)], [])
    assert text.startswith("The score rose from 0.09 to 1.00, but em on dev stayed at 0.")
    assert not list(signs.of_scores([line(0.09), line(0.15)], []))


@pytest.mark.slow
def test_a_healthy_run_gets_no_warning_and_no_concern(tmp_path, capsys):
    own = ["--config.mesh.fsdp=1"]
    assert main(["train", "selfplay:demo", f"--workdir={tmp_path}", "--config.steps=15", *own]) == 0
    assert main(["diagnose", str(tmp_path), "--tasks", "40", "--replies", "2", *own]) == 0
    out, said = capsys.readouterr()
    assert "Warning" not in said
    assert [row["healthy"] for row in json.loads(out.splitlines()[-1])["roles"]] == [True, True]
    assert "Contribution" in said
    assert "training tasks of world:nim/train" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_the_first_demo_ends_well_and_every_role_has_a_part_in_it(tmp_path, capsys):
    ja.train("mhgpo:demo", tmp_path, {"mesh.fsdp": 1, "eval.every": 0})
    first, last = lines(tmp_path / "evals.jsonl")
    assert first["score"] < 0.3 < 0.85 < last["score"]
    assert "Warning" not in capsys.readouterr().err
    roles = ja.diagnose(tmp_path, data="world:test", replies=2)["roles"]
    assert [(row["contribution"] > 0.1, row["healthy"]) for row in roles] == [(True, True)] * 3
