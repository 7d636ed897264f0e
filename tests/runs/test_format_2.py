"""Runs that commit ed629b0 stored. The archive also holds the script that made them."""

import json
import shutil
from pathlib import Path

import pytest

import jaxagents as ja
from jaxagents.cli import main
from jaxagents.runs import migration
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.formats import read_trees
from jaxagents.runs.logs.reader import LoggedRun
from jaxagents.support.files import read_lines, write_lines
from tests.quick import unpack_format_2
from tests.runs.test_migration import files

HIDDEN_OPTIONS = {"team_options": {"api_key": "1 2 3 4 5 6 7", "memory_key": "chat_history"}}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack_format_2(tmp_path / "project"))


def resume(name, **more):
    command = json.loads(Path("commands.json").read_text())[name]
    command["overrides"] |= more
    ja.train("recipe.py", f"runs/{name}", **command)
    return LoggedRun(Path("runs", name))


def test_a_run_evaluates_reports_and_exports_untouched():
    run = Path("runs/first")
    before, last = files(run), read_lines(run / "evals.jsonl")[-1]
    team = ja.load(run, HIDDEN_OPTIONS | {"mesh.fsdp": 1}, trust=True)
    (line,) = team.evaluate()
    assert (line["score"], line["left_out"]) == (pytest.approx(last["score"]), 2)
    team.export("exported")
    assert main(["report", "runs", "--out", "all.html"]) == 0
    assert main(["report", str(run), "--out", "one.html"]) == 0
    assert files(run) == before


def test_the_same_command_resumes_its_series_of_scores_and_keeps_its_checkpoints():
    before = read_lines(Path("runs/first/evals.jsonl"))
    ja.train("recipe.py", "runs/first", {"steps": 5})
    run = resume("first", steps=6)
    *earlier, _, last = read_lines(run.path / "evals.jsonl")
    assert earlier == before
    assert [line["step"] for line in run.first_set()] == list(range(7))
    assert last["gain"] == pytest.approx(last["score"] - before[0]["score"])
    assert (run.edits, RunFolder(run.path).checkpoints.steps()) == ([], list(range(7)))
    stored = json.loads((run.path / "config.json").read_text())
    assert stored["format"] == migration.FORMAT
    assert stored["config"]["team_options"] == {"api_key": "<secret>", "memory_key": "chat_history"}


def test_scores_that_left_lost_episodes_out_are_not_continued():
    log = Path("runs/first/evals.jsonl")
    write_lines(log, [line | {"excluded": line["step"] == 2} for line in read_lines(log)])
    assert [line["step"] for line in resume("first").first_set()] == [0, 4]


def test_a_run_that_started_from_another_now_leaves_out_its_questions():
    assert LoggedRun(Path("runs/second")).evals[-1]["left_out"] == 0
    assert [line["left_out"] for line in resume("second", steps=2).first_set()] == [2, 2, 2]


def test_if_that_other_run_is_gone_the_count_is_unknown():
    shutil.rmtree("runs/first")
    (line,) = ja.load("runs/second", HIDDEN_OPTIONS | {"mesh.fsdp": 1}, trust=True).evaluate()
    assert (line["left_out"], line["seen"]) == (None, None)


def test_a_student_copies_its_teacher_when_it_resumes():
    resume("student", steps=2)
    shutil.rmtree("runs/first")
    assert len(resume("student", steps=3).metrics) == 3


def test_masked_calls_are_marked_alike_before_and_after_the_rewriting():
    log = Path("runs/first/episodes/000001.jsonl")
    trees = read_trees(log)
    marked = {t["task"]["question"] for t in trees for call in t["calls"] if call.get("masked")}
    assert marked == {"1 1"}
    with RunFolder("runs/first").locked():
        assert read_lines(log) == read_trees(log) == trees
