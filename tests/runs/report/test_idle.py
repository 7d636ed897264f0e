from tests.runs.report.logs import write_run
from tests.runs.report.test_charts import chart_of, legend

PHASES = {"time/step": lambda n: 20, "time/rollout": lambda n: 12}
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


def test_a_run_that_logged_none_has_no_such_part(tmp_path, page, show):
    write_run(tmp_path / "run", 10, **PHASES)
    show()
    assert page.locator("h2").all_inner_texts()[-2:] == ["The step", "Settings"]
