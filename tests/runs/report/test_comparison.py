"""What a comparison says, on its page and from the command."""

import json

import pytest
from playwright.sync_api import expect

from jaxagents.cli import main
from jaxagents.cli.studies import runner
from jaxagents.runs.comparison.arms import compare, pool_seeds
from jaxagents.runs.comparison.best import best_arm
from jaxagents.runs.logs.reader import LoggedRun, find_runs
from jaxagents.types.errors import UserError
from tests.runs.report.logs import score, write_run

SECONDS = {"time/step": lambda n: 41 if n == 1 else 1, "time/compile": lambda n: 40 * (n == 1)}


def write_arm(folder, *scores, steps=20, settings=None, line=None, metrics=SECONDS):
    """A run for each score. One that stops before step 20 has only its start of 0.95."""
    for seed, last in enumerate(scores):
        config = {"seed": seed, "steps": 20, "team_options.style": folder.name, **(settings or {})}
        evals = [score(0, 0.1), score(20, last)] if steps == 20 else [score(0, 0.95)]
        evals = [evaluation | (line or {}) for evaluation in evals]
        write_run(folder / f"seed-{seed}", steps, evals, config, **metrics)


def cells(page, table):
    return [
        row.locator("td").all_text_contents() for row in page.locator(f"#{table} tbody tr").all()
    ]


def verdicts(page):
    return page.locator(".verdict").all_text_contents()


@pytest.mark.parametrize(
    ("arms", "verdict"),
    [
        # Student's t for one degree of freedom is 12.706.
        (
            {"a": (0.2, 0.9), "b": (0.4, 0.9)},
            "No clear difference between b and a in em on d. b leads a by 0.100 ± 1.271.",
        ),
        (
            {"a": (0.7, 0.81), "b": (0.2, 0.3)},
            "a wins in em on d. a leads b by 0.505 ± 0.064.",
        ),
        (
            {"a": (0.2, 0.3), "b": (0.7, 0.8), "c": (0.8, 0.6)},
            "No clear difference between b and c in em on d. "
            "b leads a by 0.500 ± 0.000 and c by 0.050 ± 1.906.",
        ),
        (
            {"a": (0.3, 0.3), "b": (0.1 + 0.2, 0.1 + 0.2)},
            "No clear difference between b and a in em on d. b leads a by 0.000 ± 0.000.",
        ),
        (
            {"a": (0.2, 0.3), "b": (0.9,)},
            "Cannot tell whether b/seed-0 beats a in em on d, as that takes two seeds in common.",
        ),
    ],
)
def test_it_says_who_won_and_by_which_metric_or_that_it_cannot_tell(
    arms, verdict, tmp_path, page, show
):
    for name, scores in arms.items():
        write_arm(tmp_path / name, *scores)
    show()
    assert verdicts(page) == [verdict]
    assert page.locator(".chart h3").first.inner_text() == "Evaluation score: em on d"
    assert "The score is em on d, at the last step." in page.locator("main").inner_text()


def test_arms_are_ranked_only_against_those_that_were_scored_alike(tmp_path, page, show):
    write_arm(tmp_path / "a", 0.9, 0.9, line={"metric": "f1"})
    write_arm(tmp_path / "b", 0.1, 0.2)
    write_arm(tmp_path / "c", 0.5, 0.6)
    show()
    alone, contest = verdicts(page)
    assert alone.startswith("There is no winner")
    assert contest.startswith("c wins in em on d.")
    text = page.locator("main").inner_text()
    assert "The score of a is f1 on d, at the last step. The score of b and c is em on d" in text


def test_the_axis_follows_the_scores_and_not_their_wide_intervals(tmp_path, page, show):
    write_arm(tmp_path / "a", 0.2, 0.9)
    write_arm(tmp_path / "b", 0.9, 1.0)
    show()
    chart = page.locator(".chart").first
    assert chart.locator("text.y").all_text_contents() == ["0", "0.5", "1"]
    assert chart.locator("button").all_inner_texts() == ["a 0.55 ± 4.45", "b 0.95 ± 0.635"]


def test_an_unfinished_arm_is_marked_and_not_ranked(tmp_path, page, show):
    write_arm(tmp_path / "a", 0, 0, steps=3)
    write_arm(tmp_path / "b", 0.1, 0.2)
    write_arm(tmp_path / "c", 0.5, 0.6)
    show()
    assert verdicts(page) == [
        "c wins in em on d. c leads b by 0.400 ± 0.000.",
        "a has not finished, so it is not ranked: "
        "seed 0 is at step 3 of 20; seed 1 is at step 3 of 20.",
    ]
    unfinished, finished, _ = cells(page, "comparison")
    assert unfinished[2:6] == ["0.950 ± 0.000", "unfinished", "", ""]
    assert finished[3:6] == ["0.150 ± 0.635", "+0.050 ± 0.635", ""]
    assert page.locator(".legend button").first.inner_text().startswith("a (unfinished)")
    with pytest.raises(UserError, match=r"best yet.*seed-0 is at step 3 of 20"):
        best_arm(tmp_path, "best")
    page.get_by_role("link", name="unfinished, at step 3 of 20").first.click()
    expect(page.locator("#summary")).to_contain_text("unfinished, at step 3 of 20")


def test_a_seed_that_was_never_scored_leaves_its_arm_unfinished(tmp_path):
    write_arm(tmp_path / "a", 0.5, 0.6)
    write_run(tmp_path / "a/seed-2", 0, [], {"seed": 2, "steps": 20, "team_options.style": "a"})
    (row,) = compare(pool_seeds(find_runs([tmp_path])))
    assert (row["finished"], row["score"], row["scores"]) == (False, None, [0.5, 0.6, None])


@pytest.mark.parametrize(
    ("config", "scores", "progress"),
    [
        ({"steps": 4}, {0: 0, 4: 1}, ""),
        ({"steps": 4}, {0: 0, 2: 1}, "step 4, before its last evaluation"),
        ({"steps": 4}, {}, ""),
        ({"steps": 99, "token_budget": 18}, {0: 0, 4: 1}, ""),
        ({"steps": 99, "token_budget": 5000}, {0: 0, 4: 1}, "step 4, with 20 of 5,000 tokens"),
        ({"steps": 99, "eval.patience": 2}, {0: 1, 2: 1, 4: 0}, ""),
        ({"steps": 99, "eval.patience": 2}, {0: 0, 2: 1, 4: 0}, "step 4 of 99"),
    ],
)
def test_a_run_ends_by_its_steps_its_budget_or_its_patience(config, scores, progress, tmp_path):
    evals = [score(step, value) for step, value in scores.items()]
    assert LoggedRun(write_run(tmp_path, 4, evals, config)).unfinished == progress


@pytest.mark.parametrize("out", ["runs/report.html", "else where/50% #1?.html"])
def test_each_seeds_score_links_to_its_page_which_links_back(out, tmp_path, page):
    write_arm(tmp_path / "runs/a", 0.2, 0.3)
    write_arm(tmp_path / "runs/b", 0.7, 0.8)
    before = set(tmp_path.glob("runs/[ab]/**/*"))
    assert main(["report", str(tmp_path / "runs"), "--out", str(tmp_path / out)]) == 0
    assert set(tmp_path.glob("runs/[ab]/**/*")) == before
    page.goto((tmp_path / out).as_uri())
    runs = {"0.200": "a/seed-0", "0.300": "a/seed-1", "0.700": "b/seed-0", "0.800": "b/seed-1"}
    assert [row[3] for row in cells(page, "runs")] == [
        str(tmp_path / "runs" / name) for name in runs.values()
    ]
    for value, name in runs.items():
        page.get_by_role("link", name=value).click()
        expect(page.locator("h1")).to_have_text(name)
        assert cells(page, "scores")[0][4].startswith(value)
        page.get_by_role("link", name="Back to the comparison").click()
        expect(page.locator("h1")).to_have_text("a vs b")


def test_seconds_of_compiling_are_apart_and_an_estimate_is_marked(tmp_path, page, show):
    write_arm(tmp_path / "logged", 0.2, 0.3)
    write_arm(tmp_path / "older", 0.2, 0.3, metrics={"time/step": SECONDS["time/step"]})
    write_arm(tmp_path / "student", 0.2, 0.3)
    for run in (tmp_path / "student").iterdir():
        (run / "teacher.json").write_text(json.dumps({"time/step": 15, "time/compile": 10}))
    show()
    assert page.locator("#comparison th").all_text_contents()[8:10] == [
        "Training seconds",
        "Compiling seconds",
    ]
    seconds = [row[8:10] for row in cells(page, "comparison")]
    assert seconds == [["20.0", "40.0"], ["~20.0", "~40.0"], ["25.0", "50.0"]]


def test_the_command_prints_the_same(tmp_path, monkeypatch, capsys):
    write_arm(tmp_path / "a", 0.7, 0.81)
    write_arm(tmp_path / "b", 0.2, 0.3)
    write_arm(tmp_path / "c", 0, 0, steps=3)
    monkeypatch.setattr(runner, "run_all", lambda *_: pool_seeds(find_runs([tmp_path])))
    assert main(["compare", "a.py", "--workdir", str(tmp_path)]) == 0
    out, err = capsys.readouterr()
    a, b, c = map(json.loads, out.splitlines())
    assert a["verdict"] == b["verdict"] == "a wins in em on d. a leads b by 0.505 ± 0.064."
    assert a["sets"] == [{"dataset": "d", "metric": "em"}]
    assert (a["seconds"], a["training_seconds"], a["compile_seconds"]) == (60, 20, 40)
    assert (c["finished"], c["score"], c["versus_first"]) == (False, None, None)
    folder = str(tmp_path / "c/seed-1")
    assert c["runs"][1] == {"seed": 1, "path": folder, "unfinished": "step 3 of 20"}
    for words in (a["verdict"], c["verdict"], "The score is em on d", folder):
        assert words in err


BROKEN_WORDS = """() => {
    const broken = [], range = document.createRange();
    const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
    for (let text; (text = texts.nextNode()); ) {
        if (!text.parentNode.closest("table, .legend, .verdict")) continue;
        for (const word of text.data.matchAll(/\\S+ ± \\S+|\\S+/g)) {
            range.setStart(text, word.index);
            range.setEnd(text, word.index + word[0].length);
            const rows = new Set([...range.getClientRects()].map((box) => box.top));
            if (word[0].length <= 32 && rows.size > 1) broken.push(word[0]);
        }
    }
    return broken;
}"""


@pytest.mark.parametrize("width", [320, 770, 900, 1280])
def test_numbers_and_keys_stay_whole_in_a_narrow_window(width, tmp_path, page, show):
    metrics = SECONDS | {"tokens": lambda n: 123_456}
    for rate in (1e-6, 1e-3):
        settings = {"optimizer.learning_rate": rate, "team_options.prompt": f"{rate}漢字" * 5}
        arm = tmp_path / f"optimizer.learning_rate={rate}"
        write_arm(arm, 0.2, 0.9, settings=settings, metrics=metrics)
    show()
    page.set_viewport_size({"width": width, "height": 600})
    for _ in ("the comparison", "a run"):
        page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
        assert [word for word in page.evaluate(BROKEN_WORDS) if "漢" not in word] == []
        page.get_by_role("link").first.click()
        page.wait_for_load_state()
