import pytest
from playwright.sync_api import expect

from jaxagents.support.files import write_lines
from tests.runs.report.logs import call, episode, nested_tree, score, tree, write_run


@pytest.fixture(autouse=True)
def run(tmp_path, show):
    def answered(question, outcome, result):
        thought = call("answerer", 0, thinking=f"It is {result}, surely.")
        return tree(question, [thought], [episode([0], outcome, result=result)])

    counts = {"episodes": lambda n: 64, "failed": lambda n: 9}
    run = write_run(
        tmp_path / "run", 3, [score(0, 0.1), score(3, 0.2)], {"team": "t" * 99}, **counts
    )
    for step, (outcome, result) in {0: (0, "Rome"), 3: (1, "Paris")}.items():
        trees = [answered("held 1", 0, "Oslo"), answered("held 2", outcome, result)]
        write_lines(run / f"eval_episodes/{step:06d}.jsonl", trees)
    for step in (1, 2, 3):
        trees = [nested_tree(f"first of {step}"), nested_tree("second"), answered("third", 1, "x")]
        write_lines(run / f"episodes/{step:06d}.jsonl", trees)
    show()


def test_pickers_agree_with_the_page_after_back_a_reload_or_an_edited_address(page, tmp_path):
    def assert_shows(step, question):
        expect(page.locator(".tree summary b").first).to_have_text(f"first of {step}")
        expect(page.locator(".question pre")).to_have_text(f"held {question}")
        assert (page.input_value("#step"), page.input_value("#question")) == (step, question)

    page.select_option("#step", "3")
    page.select_option("#question", "1")
    assert page.url.endswith("#step=3&question=1")
    (tmp_path / "other.html").write_text('<link rel="icon" href="data:,">')
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    assert_shows("3", "1")
    page.reload()
    assert_shows("3", "1")
    page.goto(page.url.replace("step=3&question=1", "step=1&question=absent"))
    assert_shows("1", "2")


def test_before_and_after_gives_the_gold_the_thinking_the_share_and_what_changed(page):
    options = page.locator("#question option").all_inner_texts()
    assert options == ["[same answer] held 1", "[changed: better] held 2"]
    assert "gold: Paris" in page.locator(".question").inner_text()
    thoughts = page.locator(".thinking").all_inner_texts()
    assert thoughts == ["thinking: It is Rome, surely.", "thinking: It is Paris, surely."]
    assert "2 of 192 evaluation questions" in page.locator("main").inner_text()


def test_failed_episodes_are_named_and_can_be_shown_alone(page):
    summary = page.locator(".tree > summary").first
    assert "outcomes: 1, failed (0), 0, 0, excluded, 0" in summary.inner_text()
    assert page.locator("#step option").first.inner_text() == "1 (2 failed)"
    assert "with 2 of the 9 that failed" in page.locator("main").inner_text()
    page.select_option("#outcome", "failed")
    assert page.locator(".tree").count() == 2
    [end] = page.locator(".tree .end").all_inner_texts()
    assert ("failed (0)" in end, "ActionError: no move" in end) == (True, True)


def test_numbers_are_labelled_and_a_groups_members_are_marked_across_trees(page):
    lead = page.locator(".tree .call").first
    assert "advantage +0.5" in lead.inner_text()
    marked = page.locator(".call:has([aria-pressed=true]) header > b")
    lead.get_by_role("button", name="group 1: 2 saved calls").click()
    assert marked.all_inner_texts() == ["lead", "lead"]
    page.get_by_role("button", name="group 2").first.click()
    assert marked.all_inner_texts() == ["planner", "planner"]


@pytest.mark.parametrize("width", [320, 500, 1000])
def test_nested_branches_and_all_else_fit_a_narrow_window(page, width):
    page.set_viewport_size({"width": width, "height": 600})
    first = page.locator(".tree").first
    assert first.locator(".branch .branch .end").count() == 6
    assert first.locator(".branch .branch > .faint").last.inner_text() == "branch 2, then 3 of 3"
    sticking_out = """() => [...document.querySelectorAll("main *")]
        .filter((node) => node.getBoundingClientRect().right > innerWidth).map((n) => n.tagName)"""
    assert page.evaluate(sticking_out) == []
