from playwright.sync_api import expect

from tests.runs.report.logs import score, write_run


def chart_of(page, title):
    return page.locator(".chart", has=page.locator("h3", has_text=title))


def legend(chart):
    return [chart.locator(".legend div").inner_text(), *chart.locator("button").all_inner_texts()]


def point_at(chart, share):
    """`share` is how far along the axis of steps."""
    box = chart.locator(".plot").bounding_box()
    chart.locator(".plot").hover(position={"x": box["width"] * (42 + 266 * share) / 320, "y": 30})


def test_pointing_or_the_keyboard_gives_each_lines_value_at_a_step(tmp_path, page, show):
    parts = {"reward/em": lambda n: n / 10, "reward/f1": lambda n: None if n == 5 else 1}
    write_run(tmp_path / "run", 10, [score(0, 0.25), score(10, 0.5)], **parts)
    show()
    chart = chart_of(page, "Parts of the reward")
    assert legend(chart) == ["Latest, at step 10", "em 1", "f1 1"]
    assert chart.locator("svg text").last.text_content() == "step"
    point_at(chart, 0.5)
    assert legend(chart) == ["At step 5", "em 0.5", "f1 no value"]
    assert chart.locator("polyline").count() == 3
    page.locator("nav button").last.focus()
    for key in ("Tab", "ArrowLeft"):
        page.keyboard.press(key)
    expected = ["At step 0 · ± is the 95% interval", "d 0.25 ± 0.196"]
    assert legend(chart_of(page, "Evaluation score")) == expected


def test_a_long_run_says_which_steps_a_value_is_the_mean_of_and_where_code_changed(
    tmp_path, page, show
):
    write_run(tmp_path / "run", 600, code_changed=lambda n: 1 if n == 299 else None)
    show()
    chart = chart_of(page, "Training reward")
    assert "code was edited before step 299" in page.locator(".warning").inner_text()
    assert chart.locator(".edit").count() == 1
    chart.locator(".plot").press("Home")
    assert legend(chart) == ["At step 3 · mean of steps 1 to 3", "reward 0.002"]
    point_at(chart, 0.5)
    caption = "At step 300 · mean of steps 298 to 300 · code edited before step 299"
    assert legend(chart) == [caption, "reward 0.299"]


def test_a_role_can_be_shown_alone_on_an_axis_of_its_own(tmp_path, page, show):
    falling = {"roles/small/entropy": lambda n: 0.1 / n}
    equal = {f"roles/{name}/entropy": lambda n: 5 for name in ("big", "twin")}
    write_run(tmp_path / "run", 10, **falling, **equal)
    show()
    chart = chart_of(page, "Entropy")
    top = chart.locator("text.y").last
    expect(top).to_have_text("6")
    _, big, twin = (
        one.get_attribute("stroke-dasharray") for one in chart.locator("polyline").all()
    )
    assert big != twin
    for expected in ("0.1", "6"):
        chart.get_by_role("button", name="small").click()
        expect(top).to_have_text(expected)
    page.select_option("#role", "small")
    page.reload()
    expect(top).to_have_text("0.1")
    assert legend(chart)[1:] == ["small 0.01"]


def test_a_value_is_rounded_once_and_a_count_not_at_all(tmp_path, page, show):
    counts = {"tokens/prompt": lambda n: 1_234_567, "tokens/decoded": lambda n: 1664}
    seconds = {"time/step": lambda n: 2.03, "time/compile": lambda n: 0}
    write_run(
        tmp_path / "run", 2, reward=lambda n: 0.51152, tokens=lambda n: 6173, **counts, **seconds
    )
    show()
    assert legend(chart_of(page, "Training reward"))[1:] == ["reward 0.512"]
    assert legend(chart_of(page, "Tokens"))[1:] == ["prompt 1,234,567", "decoded 1,664"]
    assert page.locator("#summary").inner_text().endswith("2 steps · 12,346 tokens · 4.06 s")


def test_no_two_lines_share_a_colour(tmp_path, page, show):
    names = [f"roles/{n}/entropy" for n in range(11)] + [f"reward/{n}" for n in range(30)]
    write_run(tmp_path / "run", 2, **dict.fromkeys(names, float))
    show()
    for title, count in (("Entropy", 11), ("Parts of the reward", 30)):
        lines = chart_of(page, title).locator("polyline")
        strokes = lines.evaluate_all("(lines) => lines.map((n) => getComputedStyle(n).stroke)")
        assert len(set(strokes)) == count


def test_an_axis_holds_values_of_either_sign_and_a_line_of_zeros(tmp_path, page, show):
    write_run(tmp_path / "run", 3, reward=lambda n: -0.3 * n, failed=lambda n: 0)
    show()
    for title, ticks in (("Training reward", ["-1", "-0.5", "0"]), ("failed", ["0", "0.5", "1"])):
        assert chart_of(page, title).locator("text.y").all_text_contents() == ticks
