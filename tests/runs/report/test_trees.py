import re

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
    assert {"step=3", "question=1"} <= set(page.url.split("#")[1].split("&"))
    (tmp_path / "other.html").write_text('<link rel="icon" href="data:,">')
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    assert_shows("3", "1")
    page.reload()
    assert_shows("3", "1")
    page.goto(page.url.split("#")[0] + "#step=1")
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


def test_a_groups_button_counts_the_calls_that_a_filter_leaves(page):
    page.select_option("#outcome", "failed")
    page.get_by_role("button", name="group 2: 1 of 2 saved calls shown").click()
    assert page.locator(".call:has([aria-pressed=true])").count() == 1
    page.get_by_role("button", name="group 1: 2 saved calls").click()
    assert page.locator(".call:has([aria-pressed=true])").count() == 2


def open_afresh(page, address):
    page.goto("about:blank")
    page.goto(address)


def test_a_copied_address_opens_the_same_section_step_and_tree(page):
    page.locator(".tree > summary").nth(1).click()
    assert page.url.endswith("#section=credit&step=2&outcome=all&tree=2")
    open_afresh(page, page.url)
    assert page.locator(".tree[open] > summary b").all_inner_texts() == ["second"]
    expect(page.locator(".tree[open] > summary")).to_be_focused()
    assert page.locator(".tree[open]").bounding_box()["y"] == pytest.approx(0, abs=1)

    page.select_option("#step", "3")
    assert "tree" not in page.url.split("#")[1]
    assert page.locator(".tree[open] > summary b").all_inner_texts() == ["first of 3"]


def test_the_address_follows_a_reader_who_only_scrolls(page):
    page.set_viewport_size({"width": 1000, "height": 400})
    page.locator(".tree .call").nth(2).evaluate("(node) => node.scrollIntoView()")
    expect(page).to_have_url(re.compile("#section=credit&step=2&outcome=all&tree=1$"))
    page.locator(".question").evaluate("(node) => node.scrollIntoView()")
    expect(page).to_have_url(re.compile("section=before-after(?!.*tree)"))
    open_afresh(page, page.url)
    expect(page.get_by_role("heading", name="Before and after")).to_be_in_viewport()
    expect(page.locator("h1")).not_to_be_in_viewport()


@pytest.mark.parametrize(
    ("address", "asked", "instead"),
    [
        ("section=credit&step=99&tree=2", "step 99", " It shows step 2."),
        ("question=<b>7", "question <b>7", " It shows question 2."),
        ("section=credit&tree=9", "tree 9", ""),
        ("section=gone", "section gone", ""),
    ],
)
def test_what_the_address_names_in_vain_is_announced(page, address, asked, instead):
    open_afresh(page, f"{page.url}#{address}")
    notice = page.locator(".warning")
    expect(notice).to_have_text(
        f"The address asks for {asked}, which this page does not have.{instead}"
    )
    expect(notice).to_be_in_viewport()


def test_tab_goes_on_inside_the_section_whose_button_was_pressed(page):
    for name, control in (("Before and after", "#question"), ("Who got the credit", "#step")):
        page.get_by_role("button", name=name).press("Enter")
        page.keyboard.press("Tab")
        expect(page.locator(control)).to_be_focused()


@pytest.mark.parametrize("width", [320, 500, 1000])
def test_nested_branches_and_all_else_fit_a_narrow_window(page, width):
    page.set_viewport_size({"width": width, "height": 600})
    first = page.locator(".tree").first
    assert first.locator(".branch .branch .end").count() == 6
    assert first.locator(".branch .branch > .faint").last.inner_text() == "branch 2, then 3 of 3"
    sticking_out = """() => [...document.querySelectorAll("main *")]
        .filter((node) => node.getBoundingClientRect().right > innerWidth).map((n) => n.tagName)"""
    assert page.evaluate(sticking_out) == []


def test_sub_agents_are_nested_under_their_parent(page, tmp_path, show):
    places = {
        "boss": [[0, 0, 0], [0, 0, 2]],
        "worker": [[0, 0, 1, 0, 0, 0, 0], [0, 0, 1, 0, 0, 0, 2], [0, 0, 1, 1, 0, 0, 0]],
        "intern": [[0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 0]],
    }
    calls = [call(role, 0, place=place) for role in places for place in places[role]]
    for step in (1, 2, 3):
        trees = [tree("delegated", calls, [episode(list(range(6)), 1)])]
        write_lines(tmp_path / f"run/episodes/{step:06d}.jsonl", trees)
    show()
    path = page.locator(".tree .path").first
    expect(path.locator("> .call header > b")).to_have_text(["boss", "boss"])
    first, second = path.locator("> .subagent").all()
    expect(first.locator("> .call header > b")).to_have_text(["worker", "worker"])
    expect(first.locator("> .subagent > .call header > b")).to_have_text(["intern"])
    expect(second.locator(".call")).to_have_count(1)
