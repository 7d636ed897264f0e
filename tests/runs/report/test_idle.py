import pytest

from tests.runs.report.logs import write_run
from tests.runs.report.test_charts import chart_of, legend

PHASES = {"time/step": lambda n: 20, "time/rollout": lambda n: 12, "time/compile": lambda n: 0}
IDLE = {
    "time/sampler_idle/tools": lambda n: 2,
    "time/sampler_idle/teams": lambda n: 0.1,
    "time/sampler_idle/update": lambda n: n,
    "time/learner_idle/rollout": lambda n: 15,
    "time/learner_idle/hosts": lambda n: 0,
    "time/learner_idle/credit": lambda n: 1,
}
LAG = {"lag": lambda n: min(n - 1, 2), "lag/ratio": lambda n: 0.98, "lag/clipped": lambda n: n / 50}


def totals(page):
    return page.locator(".idle h3", has_text="sat idle").all_inner_texts()


def test_a_reader_sees_how_long_each_side_sat_idle_and_on_what(tmp_path, page, show):
    write_run(tmp_path / "run", 10, **PHASES, **IDLE, **LAG)
    show()
    assert totals(page) == [
        "The sampler sat idle for 38.0% of 3.33 min, over 10 steps",
        "The learner sat idle for 80.0% of 3.33 min, over 10 steps",
    ]
    assert page.locator("#sampler-idle tbody tr").all_inner_texts() == [
        "new weights\t55 s\t27.5%",
        "tools\t20 s\t10.0%",
        "the teams' Python\t1 s\t0.5%",
    ]
    bar = page.locator(".bar").last
    filled = bar.locator("span").first.bounding_box()["width"] / bar.bounding_box()["width"]
    assert round(filled, 2) == 0.75
    expected = {
        "seconds of the learner": ["episodes 15", "other hosts 0", "work on the host 1"],
        "Seconds in each phase": ["rollout 12"],
        "Lag, in steps": ["lag 2"],
        "Ratio that corrects": ["ratio 0.98"],
        "Share clipped": ["clipped 0.2"],
    }
    assert {title: legend(chart_of(page, title))[1:] for title in expected} == expected


def test_shares_count_only_the_steps_that_logged_idle_time(tmp_path, page, show):
    resumed = {"time/learner_idle/saving": lambda n: 5 if n > 8 else None}
    write_run(tmp_path / "run", 10, **PHASES, **resumed)
    show()
    assert totals(page) == ["The learner sat idle for 25.0% of 40 s, over 2 steps"]
    assert page.locator("#learner-idle tbody tr").all_inner_texts() == ["saving\t10 s\t25.0%"]
    assert chart_of(page, "Lag").count() == 0


def test_a_run_that_logged_none_shows_no_idle_time(tmp_path, page, show):
    write_run(tmp_path / "run", 10, **PHASES)
    show()
    assert totals(page) == []


def compiling_at(*steps, logged):
    """Steps take 1 s, with a wait of 0.1 s for weights. Those that compile take 42 s more."""

    def extra(step):
        return 42 if step in steps else 0

    return {
        "time/step": lambda n: 1 + extra(n),
        "time/update": lambda n: 0.1 + extra(n),
        "time/sampler_idle/update": lambda n: 0.1 + extra(n),
        "time/sampler_idle/tools": lambda n: 0.5,
        "time/compile": lambda n: extra(n) if logged else None,
    }


@pytest.mark.parametrize(
    ("steps", "logged", "title", "left_out"),
    [
        ((1,), True, "Compiling took 42 s of 48 s", "step 1,"),
        ((1, 4), True, "Compiling took 84 s of 90 s", "steps 1, 4,"),
        ((1,), False, "Compiling took about 42 s of 48 s", "step 1,"),
    ],
)
def test_compiling_is_shown_apart_from_the_waits(
    steps, logged, title, left_out, tmp_path, page, show
):
    write_run(tmp_path / "run", 6, **compiling_at(*steps, logged=logged))
    show()
    assert page.locator("#compiling h3").inner_text() == title
    explanation = page.locator("#compiling .faint").inner_text()
    assert f"leave out {left_out}" in explanation
    assert ("did not log it" in explanation) == (not logged)
    waits = [row.split("\t") for row in page.locator("#sampler-idle tbody tr").all_inner_texts()]
    assert [(name, share) for name, _, share in waits] == [
        ("tools", "50.0%"),
        ("new weights", "10.0%"),
    ]
    assert chart_of(page, "Seconds in each phase").locator("text.y").last.text_content() == "0.1"


def test_one_step_that_did_not_log_its_compiling_gives_no_figure(tmp_path, page, show):
    write_run(tmp_path / "run", 1, **compiling_at(1, logged=False))
    show()
    assert page.locator("#compiling h3").inner_text() == "The time of compiling is unknown"
    assert totals(page) == []
