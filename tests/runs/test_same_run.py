"""A resume is the same run, wherever its project has moved."""

import datetime
import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest

import jaxagents as ja
from jaxagents.assembly import datasets
from jaxagents.assembly.models import find_model
from tests.quick import lines, unpack_format_1, write_tasks
from tests.training.test_safe_defaults import config, sheet, toll

CODE = """
BONUS = 0

async def team(team, task, *, word=" pick"):
    found = await team.search(task.question)
    return await team.ask("editor", task.question, word, choices=["1", "2"])

def paid(reply):
    return int(reply.text) + BONUS

def reward(episode, task):
    return paid(episode.result)
"""
PROJECT = {"team": "code.py:team", "reward": "code.py:reward", "data.corpus": "documents"}
PROJECT |= {"data.train": "train.csv", "data.eval": "dev.csv", "optimizer.learning_rate": 0}


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    sheet(folder / "train.csv", "where")
    sheet(folder / "dev.csv", "what")
    (folder / "documents").mkdir()
    for name in ("one", "two"):
        (folder / f"documents/{name}.md").write_text(f"what {name}")
    (folder / "code.py").write_text(CODE)
    monkeypatch.chdir(folder)
    train()
    return folder


def train(steps=2):
    return ja.train(config(**PROJECT, steps=steps), "runs/a")


def edit(file, old, new):
    Path(file).write_text(Path(file).read_text().replace(old, new))


@pytest.mark.parametrize(
    ("file", "named"),
    [("documents/two.md", r"corpus has changed, in two\.md"), ("train.csv", "other tasks")],
)
def test_changed_data_is_refused_by_name(project, file, named):
    edit(file, "wh", "th")
    with pytest.raises(ja.UserError, match=named):
        train(3)


def test_the_same_bytes_resume_under_a_reader_that_has_changed(project, monkeypatch, capsys):
    read = datasets._read

    def read_more(name, *rest):
        return datasets.Dataset(name, [*read(name, *rest).tasks, ja.Task("who", "x")])

    monkeypatch.setattr(datasets, "_read", read_more)
    assert train(3).step == 3
    assert "now reads differently" in capsys.readouterr().err


def test_edited_code_goes_on_marked_and_gains_nothing(project):
    edit("code.py", "\n\n", "\n\n# Only a comment.\n")
    train(3)
    edit("code.py", "BONUS = 0", "BONUS = 0.5")
    train(5)
    assert [line["code_changed"] for line in lines(project / "runs/a/metrics.jsonl")] == [
        0,
        0,
        0,
        1,
        0,
    ]
    first, *_, last = lines(project / "runs/a/evals.jsonl")
    assert (last["score"] - first["score"], last["gain"]) == (pytest.approx(0.5), 0)


def test_a_default_that_has_changed_keeps_its_value(project, capsys):
    edit("code.py", '" pick"', '" answer"')
    ja.train(config(**PROJECT, steps=3), "runs/a", {"log.episodes_every": 1})
    assert "pick" in lines(project / "runs/a/episodes/000003.jsonl")[0]["calls"][0]["prompt"]["add"]
    assert "keeps team_options.word=' pick'" in capsys.readouterr().err


def test_another_option_bound_with_partial_is_refused(tmp_path):
    ja.train(config(reward=partial(toll, bonus=1)), tmp_path)
    with pytest.raises(ja.UserError, match="bonus of the reward toll was 1 and is now 2"):
        ja.train(config(reward=partial(toll, bonus=2), steps=3), tmp_path)


def test_a_dict_default_keeps_its_value_and_nan_equals_itself(tmp_path):
    def paying(bonus):
        def reward(episode, task, *, prices={"a": bonus}, limit=float("nan")):  # noqa: B006
            return prices["a"]

        return config(reward=reward, steps=bonus, **{"team_options.doors": ["1", "2"]})

    ja.train(paying(1), tmp_path)
    ja.train(paying(2), tmp_path)
    assert [line["reward"] for line in lines(tmp_path / "metrics.jsonl")] == [1, 1]


def test_a_template_sees_the_first_days_date(tmp_path, monkeypatch):
    model = shutil.copytree(find_model("tiny"), tmp_path / "model")
    template = "{{ strftime_now('%w') }} {{ messages[0].content }}"
    (model / "chat_template.jinja").write_text(template)
    own = config(**{"model.name": model, "log.episodes_every": 1})
    for steps, day in ((1, 1), (2, 2)):
        today = type(
            "date", (datetime.date,), {"today": lambda day=day: datetime.date(2024, 1, day)}
        )
        monkeypatch.setattr("jaxagents.assembly.team.date", today)
        ja.train(own | {"steps": steps}, tmp_path / "run")
        (tree, *_) = lines(tmp_path / f"run/episodes/{steps:06d}.jsonl")
        assert tree["calls"][0]["prompt"]["add"].startswith("1 where")


def test_a_copied_project_uses_its_own_files_and_a_moved_run_the_first_ones(project, tmp_path):
    def score(run):
        return ja.load(run, {"mesh.fsdp": 1}).evaluate()[0]["score"]

    assert str(project) not in (project / "runs/a/config.json").read_text()
    copy = shutil.copytree(project, tmp_path / "copy")
    edit(copy / "code.py", "BONUS = 0", "BONUS = 10")
    before = lines(project / "runs/a/evals.jsonl")[-1]["score"]
    assert score(copy / "runs/a") == pytest.approx(before + 10)
    assert score(shutil.copytree(project / "runs/a", tmp_path / "far/away/a")) == before


def test_a_project_that_is_reached_by_a_link_is_stored_relative_too(project, tmp_path):
    (tmp_path / "link").symlink_to(project)
    ja.train(config(**PROJECT, steps=0), tmp_path / "link/runs/b")
    assert str(project) not in (project / "runs/b/config.json").read_text()


def test_ranges_of_one_file_move_with_their_project_and_may_not_change(project, tmp_path):
    sheet(project / "all.csv", "where", "what", "who")
    ranges = PROJECT | {"data.train": "all.csv[:2]", "data.eval": "all.csv[2:]"}
    ja.train(config(**ranges, steps=1), "runs/b")
    os.chdir(tmp_path)
    run = project.rename(tmp_path / "renamed") / "runs/b"
    (summary,) = ja.load(run, {"mesh.fsdp": 1}).evaluate()
    assert (summary["dataset"], summary["left_out"]) == ("renamed/all.csv[2:]", 0)
    os.chdir("renamed")
    assert ja.train(config(**ranges, steps=2), run).step == 2
    with pytest.raises(ja.UserError, match="other tasks"):
        ja.train(config(**ranges | {"data.train": "all.csv[:1]"}, steps=3), run)


def test_a_run_inside_its_own_corpus_is_refused(project):
    with pytest.raises(ja.UserError, match=r"inside data\.corpus"):
        ja.train(config(**PROJECT), "documents/run")


def test_a_renamed_project_resumes_with_the_same_set(project, tmp_path):
    os.chdir(project.rename(tmp_path / "renamed"))
    train(3)
    logged = lines(Path("runs/a/evals.jsonl"))
    assert [(line["step"], line["dataset"]) for line in logged] == [
        (n, "project/dev.csv") for n in (0, 2, 3)
    ]
    assert logged[-1]["gain"] == 0


def test_a_format_1_run_resumes_with_what_it_ignored_and_on_a_file_that_reads_anew(
    tmp_path, capsys
):
    stored = unpack_format_1(tmp_path)
    first, run = json.loads((stored / "overrides.json").read_text())["mhgpo"], stored / "mhgpo"
    data = write_tasks(tmp_path / "tasks.jsonl", "train", 8)
    old = json.loads((run / "config.json").read_text())
    old["config"]["roles"] = {"rewritr": {"weights": "frozen"}, "answerer": {"model": "gpt"}}
    old["config"]["data"]["train"] = str(data)  # Its digest is now one that no reader gives.
    (run / "config.json").write_text(json.dumps(old))
    first |= {"roles": old["config"]["roles"], "data.train": data, "steps": 3}
    assert ja.train("mhgpo:demo", run, first).config.roles.to_dict() == {}
    assert "now reads differently" in capsys.readouterr().err
    edit(data, "where", "what")
    with pytest.raises(ja.UserError, match="other tasks"):
        ja.train("mhgpo:demo", run, first)
