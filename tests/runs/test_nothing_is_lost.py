"""No command deletes or overwrites something of the user's by accident."""

import json
import shutil

import pytest

import jaxagents as ja
from jaxagents.cli import main
from jaxagents.cli.studies import runner
from jaxagents.config.recipes import build_config
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.logs.reader import LoggedRun
from tests.digits import digits_config, guess
from tests.quick import lines
from tests.runs.report.logs import score, write_run

PLAIN = digits_config(**{"steps": 4, "data.eval": ""})
KEEPS_ALL = {"checkpoint.every": 1, "checkpoint.keep": 100}


def steps_in(run):
    return RunFolder(run).checkpoints.steps()


@pytest.mark.parametrize(
    ("first", "flags", "again"),
    [
        (PLAIN, KEEPS_ALL, PLAIN),
        (PLAIN | KEEPS_ALL, {}, PLAIN),
        (PLAIN | {"checkpoint.keep": 1}, KEEPS_ALL, PLAIN | {"checkpoint.keep": 1}),
        (build_config(PLAIN, KEEPS_ALL), {}, build_config(PLAIN)),
    ],
)
def test_a_resume_that_does_not_set_the_retention_keeps_it(first, flags, again, tmp_path, capsys):
    ja.train(first, tmp_path, flags)
    ja.train(again, tmp_path, {"steps": 6})
    assert steps_in(tmp_path) == [0, 1, 2, 3, 4, 5, 6]
    assert "keeps checkpoint.keep=100" in capsys.readouterr().err


def test_a_flag_or_an_edit_to_the_recipe_sets_another(tmp_path):
    ja.train(PLAIN | KEEPS_ALL, tmp_path)
    ja.train(PLAIN | KEEPS_ALL, tmp_path, {"checkpoint.keep": 3})
    assert steps_in(tmp_path) == [0, 2, 3, 4]
    ja.train(PLAIN | KEEPS_ALL | {"checkpoint.keep": 2}, tmp_path)
    assert steps_in(tmp_path) == [0, 3, 4]


def test_other_intervals_delete_no_earlier_checkpoint(tmp_path):
    ja.train(digits_config(steps=4), tmp_path, KEEPS_ALL)
    for _ in range(2):
        ja.train(digits_config(steps=4), tmp_path, {"checkpoint.every": 4, "eval.every": 1})
        assert steps_in(tmp_path) == [0, 1, 2, 3, 4]


async def licensed(team, task, licence):
    return await guess(team, task)


def test_a_resume_that_forgets_a_declared_secret_does_not_store_it(tmp_path):
    config = PLAIN | {"team": licensed, "team_options.licence": "made-up", "steps": 1}
    ja.train(config, tmp_path, {"redact": ["team_options.licence"]})
    ja.train(config, tmp_path, {"steps": 2})
    assert "made-up" not in (tmp_path / "config.json").read_text()


TEACHER = PLAIN | {"steps": 2, "checkpoint.keep": 1, "optimizer.learning_rate": 1e-2}


def study(run, steps, source):
    ja.train(PLAIN | {"loss.anchor": "teacher", "teacher.source": source, "steps": steps}, run)
    return lines(run / "metrics.jsonl")


@pytest.mark.parametrize("fate", ["trains on", "is deleted", "is an export that is replaced"])
def test_a_student_resumes_with_the_teacher_that_it_began_with(fate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ja.train(TEACHER, "teacher").export("exported")
    source = "exported" if "export" in fate else "teacher"
    unbroken = study(tmp_path / "unbroken", 2, source)
    study(tmp_path / "student", 1, source)
    shutil.rmtree("exported")
    ja.train(TEACHER | {"steps": 4}, "teacher").export("exported")
    assert steps_in("teacher") == [0, 4]
    if fate == "is deleted":
        shutil.rmtree("teacher")
    assert study(tmp_path / "student", 2, source) == unbroken
    assert unbroken[-1]["roles/agent/kl"] > 0


def test_a_damaged_copy_of_the_teacher_is_made_again(tmp_path):
    ja.train(TEACHER, teacher := tmp_path / "teacher")
    unbroken = study(tmp_path / "unbroken", 3, teacher)
    study(student := tmp_path / "student", 1, teacher)
    files = [file for file in (student / "teacher_copy/weights").rglob("*") if file.is_file()]
    max(files, key=lambda file: file.stat().st_size).unlink()
    study(student, 2, teacher)
    shutil.rmtree(teacher)
    assert study(student, 3, teacher) == unbroken


@pytest.mark.parametrize("words", [["report"], ["compare", "a.py", "--seeds", "0", "--workdir"]])
def test_a_page_of_the_users_own_is_left_alone(words, tmp_path, monkeypatch):
    run = write_run(tmp_path / "arm/seed-0", 1, [score(0, 0), score(1, 1)])
    monkeypatch.setattr(runner, "run_all", lambda *_: {"arm": [LoggedRun(run)]})
    (tmp_path / "report.html").write_text("<!doctype html>mine")
    assert main([*words, str(tmp_path)]) == main([*words, str(tmp_path)]) == 0
    assert (tmp_path / "report.html").read_text() == "<!doctype html>mine"
    assert sorted(page.name for page in tmp_path.glob("*.html")) == ["report-2.html", "report.html"]


def test_training_leaves_the_users_page_in_its_folder_alone(tmp_path):
    ja.train(PLAIN | {"steps": 1}, tmp_path)
    (tmp_path / "report.html").write_text("mine")
    ja.train(PLAIN | {"steps": 2}, tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"
    assert '"steps":2' in (tmp_path / "report-2.html").read_text()


def test_a_named_file_is_replaced_only_if_the_same_flag_wrote_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ja.train(PLAIN | {"steps": 0}, "run")
    (tmp_path / "test.csv").write_text("question,answer\n1,x\n")
    mine = json.dumps({"dataset": "mine", "predictions": ["1"], "sample": 0}) + "\n"
    (tmp_path / "mine.html").write_text(mine)
    evaluate = ["eval", "run", "--data", "test.csv", "--config.mesh.fsdp=1"]
    for words in ([*evaluate, "--items"], [*evaluate, "--episodes"], ["report", "run", "--out"]):
        assert main([*words, words[-1][2:]]) == main([*words, words[-1][2:]]) == 0
        assert main([*words, "mine.html"]) == 1
        assert "would overwrite mine.html" in capsys.readouterr().err
    assert (tmp_path / "mine.html").read_text() == mine
