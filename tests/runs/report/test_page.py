import html
import json
import re
import shutil

import pytest
from playwright.sync_api import expect

import jaxagents
from jaxagents.cli import main
from jaxagents.runs import diagnosis
from jaxagents.runs.comparison.arms import compare, pool_seeds
from jaxagents.runs.logs.reader import find_runs
from jaxagents.runs.report.collapse import warnings_of
from jaxagents.runs.report.page import render
from jaxagents.support.files import read_lines, write_lines, write_text
from tests.runs.report.logs import score, write_run

ATTACK = "</script><img src=x onerror=\"document.title='owned'\"><!--"


def test_a_reader_picks_a_step_and_opens_a_tree_in_which_text_stays_text(
    finished_run, page, tmp_path
):
    assert (finished_run / "report.html").is_file()
    run = shutil.copytree(finished_run, tmp_path / "run")
    trees = read_lines(run / "episodes/000004.jsonl")
    trees[1]["task"]["question"] = ATTACK
    first, second, third = trees[1]["calls"][:3]
    first |= {"reply": ATTACK, "tokens": [ATTACK], "prompt": {"base": 2, "keep": 3, "add": ATTACK}}
    second["prompt"] = {"base": None, "keep": 0, "add": "🙂ab"}
    third["prompt"] = {"base": 1, "keep": 2, "add": "🙃cd"}
    write_lines(run / "episodes/000004.jsonl", trees)
    assert main(["report", str(run)]) == 0

    page.goto((run / "report.html").as_uri())
    page.select_option("#step", "4")
    tree = page.locator("details.tree").nth(1)
    assert tree.locator(".node").count() == 0
    tree.locator("summary").first.click()
    assert tree.locator(".reply").first.inner_text() == ATTACK
    tree.locator(".node.call summary").first.click()
    expect(tree.locator(".node.call details pre").first).to_have_text("🙂a🙃" + ATTACK)
    assert tree.locator(".node.call").count() == len(trees[1]["calls"])
    assert tree.locator(".node.end").count() == len(trees[1]["episodes"])
    assert (page.locator("img").count(), page.title()) == (0, "run - jaxagents")
    assert page.locator("#question option").count() == 4


def test_a_trained_team_shows_its_report_in_a_notebook(finished_run, page, tmp_path):
    (tmp_path / "cell.html").write_text(jaxagents.load(finished_run)._repr_html_())
    page.goto((tmp_path / "cell.html").as_uri())
    frame = page.frame_locator("iframe")
    assert frame.locator("h1").inner_text() == "run"
    frame.locator("#role").select_option("answerer")
    expect(frame.locator(".legend button", has_text="rewriter")).to_have_count(0)


def test_seeds_are_pooled_and_differences_are_paired(tmp_path, page):
    for seed, (a, b) in enumerate([(0.1, 0.2), (0.5, 0.7), (0.9, 1.2)]):
        for arm, end in (("a", a), ("b", b)):
            config = {"seed": seed, "branching.rule": arm}
            write_run(tmp_path / f"{arm}/seed-{seed}", 2, [score(0, 0), score(2, end)], config)
    first, second = compare(pool_seeds(find_runs([tmp_path])))
    assert (first["arm"], first["seeds"], first["tokens"], first["versus_first"]) == (
        "a",
        3,
        10,
        None,
    )
    # Student's t for two degrees of freedom is 4.303.
    assert first["score_ci"] == pytest.approx(4.303 * 0.4 / 3**0.5, rel=1e-3)
    assert (second["versus_first"], second["versus_first_ci"]) == pytest.approx(
        (0.2, 0.2484), rel=1e-3
    )
    assert main(["report", str(tmp_path)]) == 0
    page.goto((tmp_path / "report.html").as_uri())
    assert "+0.200 ± 0.248" in page.locator("#comparison").inner_text()
    assert page.title() == "a vs b - jaxagents"
    assert page.locator("#settings td").all_inner_texts() == ["branching.rule", "a", "b"]
    chart = page.locator(".chart").first
    chart.locator(".plot").focus()
    assert "At step 2 · mean of 3 seeds" in chart.inner_text()
    assert chart.locator("button").all_inner_texts() == ["a 0.5 ± 0.994", "b 0.7 ± 1.24"]


def test_a_comparison_uses_only_scores_that_were_taken_alike(tmp_path, page, show):
    rescored = [score(0, 0.1), score(0, 0.6, way="new"), score(2, 0.7, way="new", seen=True)]
    write_run(tmp_path / "a", 2, rescored, code_changed=lambda n: n - 1, tokens=lambda n: None)
    write_run(tmp_path / "b", 2, [score(0, 0.1), score(2, 0.9, way="other")])
    a, b = compare(pool_seeds(find_runs([tmp_path])))
    assert (a["start"], a["gain"], a["tokens"]) == (0.6, pytest.approx(0.1), 0)
    assert (b["start"], b["gain"], b["versus_first"]) == (None, None, None)
    show()
    edited, seen, unlike = page.locator(".warning").all_inner_texts()
    assert unlike == "The scores of b and a are not compared: they have other metrics."
    assert edited == "a, seed 0: The team's or the reward's code was edited before step 2."
    assert "wholly of training questions" in seen
    page.locator(".plot").first.press("Home")
    assert page.locator(".chart").first.locator("button b").all_inner_texts() == [
        "0.6",
        "no value",
    ]


def test_a_gain_is_shown_only_against_a_step_0_that_was_scored_alike(tmp_path, page, show):
    gain = {"gain": 0.2, "gain_se": 0.1}
    later = score(4, 0.8, way="new", left_out=3, seen=True, excluded=5, trimmed=2, **gain)
    write_run(tmp_path / "run", 4, [score(0, 0.1), score(2, 0.3, **gain), later])
    show()
    old, new = (
        row.locator("td").all_inner_texts() for row in page.locator("#scores tbody tr").all()
    )
    assert (old[0], old[-1]) == ("d (scoring 1 of 2)", "0.200 ± 0.196")
    assert (new[0], new[-1]) == ("d (training questions, scoring 2 of 2)", "none")
    assert "3 left out" in new[2]
    assert (new[1], old[1]) == ("new · greedy · 2 prompts trimmed", "em · greedy")
    assert new[4].endswith("at step 4, with 5 episodes lost")
    assert page.locator(".chart").first.locator("polyline").count() == 2


def test_the_settings_and_the_tab_tell_runs_apart(tmp_path, page, show):
    write_run(tmp_path / "<i>arm/seed-1", 0, config={"seed": 1, "team_options.style": ATTACK})
    show()
    assert page.title() == "<i>arm/seed-1 - jaxagents"
    cells = page.locator("#settings td").all_inner_texts()
    assert cells == ["seed", "1", "0", "steps", "0", "100", "team_options.style", ATTACK, ""]
    page.get_by_role("button", name="Settings").click()
    expect(page.locator("#settings")).to_be_in_viewport()


def test_the_script_is_ascii_so_that_its_hash_holds_in_a_page_of_any_encoding(tmp_path):
    assert render(write_run(tmp_path / "run", 1)).rpartition("<script>")[2].isascii()


def test_a_long_runs_report_stays_small(tmp_path):
    write_run(tmp_path / "run", 10_000, reward=lambda n: n / 10_000, loss=lambda n: float("nan"))
    embedded = re.search('id="data">(.*?)</script>', render(tmp_path / "run"))[1]
    curve = json.loads(html.unescape(embedded), parse_constant=pytest.fail)["curves"]["reward"]
    assert (len(curve), curve[-1][:2]) == (250, [10_000, pytest.approx(0.998, abs=1e-3)])


def test_collapse_is_named_and_a_healthy_run_is_left_alone():
    def run(decay):
        role = {"roles/a/reward": 0, "roles/a/valid": 1}
        return [role | {"reward": 0.5, "roles/a/entropy": decay**n} for n in range(50)]

    assert warnings_of(run(0.99)) == []
    (warning,) = warnings_of(run(0.9))
    assert warning.startswith("a: entropy went from 0.82 to 0.01")


@pytest.mark.parametrize(
    ("reward", "excuse"),
    [
        (0.5, ""),
        (0.95, " The reward has risen to 0.95, so this may only mean that it has learned its job."),
    ],
)
def test_a_high_kl_is_named_whatever_the_reward(reward, excuse, tmp_path, page, show):
    role = {"roles/a/reward": lambda n: 0, "roles/a/kl": lambda n: 0.02 if n < 20 else 2.7}
    write_run(tmp_path / "run", 50, reward=lambda n: min(n / 20, reward), **role)
    show()
    warning = "a: kl went from 0.02 to 2.70, so it has moved far from its reference."
    assert page.locator(".warning").all_inner_texts() == [warning + excuse]


def test_each_role_has_a_verdict_and_an_estimate_that_says_nothing_is_unknown(tmp_path, page, show):
    def role(name, influence, half, contribution=None, trained=True, varied=1):
        measures = {"influence": influence, "influence_ci": half, "headroom": 0.01}
        measures |= {"headroom_ci": 0.02, "contribution": contribution, "contribution_ci": 0.03}
        return {"role": name, "trained": trained, "tasks": 9, "varied": varied, **measures}

    roles = [
        role("learned", 1.6, 2.3, contribution=0.6),
        role("able", 0.4, 0.1),
        role("decisive", 1.2, 0.5, trained=False),
        role("ignored", -0.02, 0.05, contribution=0),
        role("fixed", None, None, trained=False, varied=0),
    ]
    stored = {"format": 1, "step": 2, "tasks": 9, "data": ["d"], "training_questions": False}
    stored |= {"score": 0.9, "roles": [row | {"verdict": ""} for row in roles]}
    write_text(write_run(tmp_path / "run", 2) / diagnosis.FILE, json.dumps(stored))
    show()
    rows = [row.split("\t") for row in page.locator("#diagnosis tbody tr").all_inner_texts()]
    assert [(row[1], row[3], row[4].split(":")[0]) for row in rows] == [
        ("unknown", "0.600 ± 0.030", "It has learned"),
        ("0.400 ± 0.100", "not measured", "It can learn"),
        ("at least 0.700", "not measured", "It is frozen, and what it says changes the outcome."),
        (
            "at most 0.030",
            "0.000 ± 0.030",
            "It has learned nothing that shows. It has no influence",
        ),
        ("unknown", "not measured", "It is frozen, and always gives the same reply."),
    ]


def test_steps_with_no_value_neither_raise_a_warning_nor_hide_one():
    def line(entropy, reward):
        role = {"roles/a/reward": 0, "roles/a/entropy": entropy, "roles/a/reply_tokens": None}
        return role | {"reward": reward, "non_finite_updates": None}

    lines = [line(None, None), *[line(1, None)] * 2, *[line(1, 1)] * 3, *[line(0.01, 0.1)] * 3]
    entropy, reward = warnings_of(lines)
    assert ("entropy went from 1.00" in entropy, "reward fell from 1.00" in reward) == (True, True)
