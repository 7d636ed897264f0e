"""Runs that commit 4fcfe2b stored. The archive also holds the script that made them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxagents
from jaxagents.assembly.method import Method
from jaxagents.assembly.team import TeamSpec
from jaxagents.cli import main
from jaxagents.config.functions import resolve
from jaxagents.config.recipes import build_config
from jaxagents.runs import migration
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.resume.settings import without_superseded
from jaxagents.runs.stored_config import as_stored
from jaxagents.support.files import read_lines
from tests.logs import prompt_of
from tests.quick import unpack_format_1


@pytest.fixture
def stored(tmp_path):
    return unpack_format_1(tmp_path / "stored")


def files(run):
    found = (file for file in run.rglob("*") if file.is_file() and file.name != ".lock")
    return {file.relative_to(run): file.read_bytes() for file in found}


def in_full(tree):
    """A tree as format 1 logged it."""
    calls = [call | {"prompt": prompt_of(tree, call)} for call in tree["calls"]]
    episodes = [e | {"tools": [tree["tools"][n] for n in e["tools"]]} for e in tree["episodes"]]
    return {"task": tree["task"], "calls": calls, "episodes": episodes}


def migrate(run):
    with RunFolder(run).locked():
        return files(run)


@pytest.mark.parametrize("name", ["mhgpo", "opd", "agentflow"])
def test_a_stored_run_evaluates_reports_and_exports_untouched_and_then_resumes(
    name, stored, tmp_path
):
    run, items, page = stored / name, tmp_path / "items.jsonl", tmp_path / "report.html"
    before, logs = files(run), {log: read_lines(log) for log in run.rglob("*episodes/*.jsonl")}
    assert main(["eval", str(run), "--items", str(items), "--config.mesh.fsdp=1"]) == 0
    for now, then in zip(read_lines(items), read_lines(run / "evals/000002.jsonl"), strict=True):
        assert then.items() <= now.items()
    assert main(["report", str(run), "--out", str(page)]) == 0
    shown = json.loads(re.search('id="data">(.*?)</script>', page.read_text())[1])["trees"]["2"]
    assert list(map(in_full, shown)) == logs[run / "episodes/000002.jsonl"]
    assert main(["export", str(run), str(tmp_path / "out"), "--config.mesh.fsdp=1"]) == 0
    exported = load_file(tmp_path / "out/model.safetensors")
    np.testing.assert_equal(exported, load_file(stored / f"{name}.safetensors"))
    assert files(run) == before

    first = json.loads((stored / "overrides.json").read_text())[name]
    taken = []
    jaxagents.train(f"{name}:demo", run, first | {"steps": 3}, on_step=taken.append)
    assert [(metrics["step"], metrics["updates"]) for metrics in taken] == [(3, 1)]
    for log, trees in logs.items():  # Step 0 has been scored again, after what it had.
        assert list(map(in_full, read_lines(log)))[: len(trees)] == trees
    configs = [run / "config.json", *run.glob("teacher/config.json")]
    assert {json.loads(file.read_text())["format"] for file in configs} == {migration.FORMAT}


def test_a_kill_at_any_write_of_the_migration_loses_nothing(stored, tmp_path, monkeypatch):
    whole = migrate(shutil.copytree(stored / "opd", tmp_path / "whole"))
    writes = sum(data != files(stored / "opd")[name] for name, data in whole.items())
    assert writes == 9  # Two configs, and the logs of both runs.
    for survived in range(writes):
        run = shutil.copytree(stored / "opd", tmp_path / str(survived))
        left = iter(range(survived))

        def replace(draft, path, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt
            Path(draft).rename(path)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("os.replace", replace)
            migrate(run)
        assert main(["report", str(run), "--out", str(tmp_path / "report.html")]) == 0
        assert migrate(run) == whole


def test_a_damaged_log_stays_and_stops_no_migration(stored):
    (stored / "mhgpo/episodes/000001.jsonl").write_text("{half\n")
    after = migrate(stored / "mhgpo")
    assert after[Path("episodes/000001.jsonl")] == b"{half\n"
    assert json.loads(after[Path("config.json")])["format"] == migration.FORMAT


def test_moved_paths_are_rewritten_and_new_keys_are_written_in(stored, monkeypatch):
    moved = {
        "jaxagents.tasks.worlds.errands": "new.errands",
        "jaxagents.tasks.worlds.errands:pet": "new.pets:pet_of",
        "jaxagents.teams.flow_warm_start": "new.start",
    }
    monkeypatch.setattr(migration, "MOVED", moved)
    config = json.loads(migrate(stored / "agentflow")[Path("config.json")])["config"]
    assert config["tools"][3:] == ["new.errands:craft", "new.pets:pet_of"]
    assert config["warm_start"]["source"] == "new.start:demonstrations"
    assert (config["backend"], config["loss"]["kl"]) == ("auto", 0.02)


def test_a_run_of_each_recipe_is_known_as_that_recipes_and_no_others(stored):
    old = json.loads((stored / "recipes.json").read_text())
    today = {name: as_stored(build_config(name)) for name in old}
    for name, config in old.items():
        run = migration.updated_stored({"format": 1, "config": config}, stored)
        assert [one for one in old if migration.began_with(run, one, today[one])] == [name]


def test_all_that_the_recipes_of_that_commit_name_is_still_found(stored):
    for old in json.loads((stored / "recipes.json").read_text()).values():
        config = build_config(
            migration.updated_stored({"format": 1, "config": old}, stored)["config"]
        )
        Method(config)
        if "python" not in config.tools:  # That one checks for a sandbox.
            TeamSpec(config).check_reward()
        if config.warm_start.source:
            resolve("warm_start.source", config.warm_start.source)


@pytest.mark.parametrize(("name", "kind"), [("e5-small", "e5:"), ("mine", "plain:"), ("hub", "")])
def test_a_local_encoder_keeps_the_kind_that_its_name_gave_it(name, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("e5-small", "mine"):
        Path(folder).mkdir()
    updated = migration.updated_stored(
        {"format": 1, "config": {"data": {"encoder": name}}}, tmp_path
    )
    assert updated["config"]["data"]["encoder"] == kind + name
    again = without_superseded(build_config({"data.encoder": name}), updated)
    assert again.data.encoder == kind + name
