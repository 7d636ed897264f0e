import html
import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import jaxagents
from jaxagents.cli import main
from jaxagents.runs.comparison import compare, pool_seeds
from jaxagents.runs.logged import find_runs
from jaxagents.runs.migration import FORMAT
from jaxagents.runs.report.collapse import warnings_of
from jaxagents.runs.report.page import render
from jaxagents.support.files import read_lines, write_lines

ATTACK = "</script><img src=x onerror=\"document.title='owned'\"><!--"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("the report's tests need chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """A page that must log no error and ask for nothing but its own file."""
    page, trouble = browser.new_page(), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("request", lambda sent: sent.url.endswith(".html") or trouble.append(sent.url))
    yield page
    page.close()
    assert trouble == []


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
    assert (page.locator("img").count(), page.title()) == (0, "jaxagents report")
    assert page.locator("#question option").count() == 4


def test_a_trained_team_shows_its_report_in_a_notebook(finished_run, page, tmp_path):
    (tmp_path / "cell.html").write_text(jaxagents.load(finished_run)._repr_html_())
    page.goto((tmp_path / "cell.html").as_uri())
    assert page.frame_locator("iframe").locator("h1").inner_text() == "run"


def fake_run(folder, seed, rule, scores, steps=2):
    folder.mkdir(parents=True)
    config = {"seed": seed, "rule": rule, "model": {"name": "m"}}
    (folder / "config.json").write_text(json.dumps({"format": FORMAT, "config": config}))
    line = {"dataset": "d", "metric": "em", "tasks": 9, "samples": 1, "n": 9, "score_se": 0.1}
    write_lines(
        folder / "evals.jsonl",
        [line | {"step": n * steps, "score": s} for n, s in enumerate(scores)],
    )
    metrics = (
        {"step": n + 1, "reward": n / steps, "loss": float("nan"), "tokens": 5}
        for n in range(steps)
    )
    write_lines(folder / "metrics.jsonl", metrics)


def test_seeds_are_pooled_and_differences_are_paired(tmp_path, page):
    for seed, (a, b) in enumerate([(0.1, 0.2), (0.5, 0.7), (0.9, 1.2)]):
        fake_run(tmp_path / f"a/seed-{seed}", seed, "a", [0, a])
        fake_run(tmp_path / f"b/seed-{seed}", seed, "b", [0, b])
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
    assert "+0.200 ± 0.248" in page.locator("table").inner_text()


def test_a_long_runs_report_stays_small(tmp_path):
    fake_run(tmp_path / "run", 0, "a", [0, 1], steps=10_000)
    embedded = re.search('id="data">(.*?)</script>', render([tmp_path / "run"]))[1]
    curve = json.loads(html.unescape(embedded), parse_constant=pytest.fail)["curves"]["reward"]
    assert (len(curve), curve[-1]) == (250, [10_000, pytest.approx(0.998, abs=1e-3)])


def test_collapse_is_named_and_a_healthy_run_is_left_alone():
    def run(decay):
        role = {"roles/a/reward": 0, "roles/a/valid": 1}
        return [role | {"reward": 0.5, "roles/a/entropy": decay**n} for n in range(50)]

    assert warnings_of(run(0.99)) == []
    (warning,) = warnings_of(run(0.9))
    assert warning.startswith("a: entropy went from 0.82 to 0.01")
