"""A run folder is data: it runs nothing for a stranger, and holds no key."""

import json
import shutil

import pytest

import jaxagents as ja
from jaxagents.cli import main
from jaxagents.config.recipes import build_config
from jaxagents.runs.folder import RunFolder
from tests.quick import train, unpack_format_1
from tests.servers import answering, completion
from tests.training.test_training import doors_config


@pytest.fixture
def tampered(finished_run, tmp_path):
    def with_settings(**changes):
        run = shutil.copytree(finished_run, tmp_path / "run")
        stored = json.loads((run / "config.json").read_text())
        for key, value in changes.items():
            old = stored["config"][key]
            stored["config"][key] = old | value if isinstance(old, dict) else value
        (run / "config.json").write_text(json.dumps(stored))
        return run

    return with_settings


def test_a_file_that_a_config_names_runs_only_with_trust(tampered, tmp_path, capsys):
    run = tampered(team="./x.py:team", team_options={})
    (run / "x.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w')\nasync def team(team, task, **options): return 'hi'"
    )
    for words in (["ask", str(run), "why?"], ["eval", str(run)]):
        assert main(words) == 1
        assert "x.py:team'. If you trust that, pass --trust" in capsys.readouterr().err
    with pytest.raises(ja.UserError, match="--trust"):
        train(run, steps=5)
    assert main(["export", str(run), str(tmp_path / "out")]) == 0
    assert not (tmp_path / "ran").exists()
    assert ja.load(run, {"mesh.fsdp": 1}, trust=True).ask("why?") == "hi"


@pytest.mark.parametrize(
    "changes",
    [
        {"reward": "os:system"},
        {"team": "jaxagents.teams.collab.coding:subprocess.run"},
        {"tools": ["read_page"]},
        {"data": {"corpus": "http://127.0.0.1:9/retrieve"}},
    ],
)
def test_other_ways_out_are_refused_too(tampered, changes):
    with pytest.raises(ja.UserError, match="--trust"):
        ja.load(tampered(**changes)).ask("why?")


def test_a_folder_cannot_swap_its_own_code_for_the_commands(tampered):
    run = tampered(team="./x.py:team")
    stored = json.loads((run / "config.json").read_text())
    stored |= {"recipe": "", "superseded": {"team": build_config("mhgpo:demo").team}}
    (run / "config.json").write_text(json.dumps(stored))
    with pytest.raises(ja.UserError, match=r"x\.py:team.*--trust"):
        train(run, steps=5)


def test_a_format_1_runs_keys_reach_no_report_and_leave_when_it_is_rewritten(tmp_path):
    run = unpack_format_1(tmp_path) / "mhgpo"
    stored = json.loads((run / "config.json").read_text())
    stored["config"]["team_options"]["api_key"] = "made-up-1"
    (run / "config.json").write_text(json.dumps(stored))
    log = min(run.glob("episodes/*"))
    log.write_text(log.read_text().replace('"prompt": "', '"prompt": "made-up-1 '))
    assert main(["report", str(run)]) == 0
    assert "made-up" not in (run / "report.html").read_text()
    with RunFolder(run).locked():
        assert [f for f in run.rglob("*.json*") if "made-up" in f.read_text()] == []


def test_a_variable_is_sent_only_with_trust(tampered, monkeypatch):
    monkeypatch.setenv("MY_KEY", "hunter2")
    with answering(completion("yes")) as (url, sent):
        run = tampered(
            roles={
                "answerer": {
                    "weights": "endpoint",
                    "url": url,
                    "model": "m",
                    "key_variable": "MY_KEY",
                }
            }
        )
        with pytest.raises(ja.UserError, match=f"{url}.*MY_KEY"):
            ja.load(run).ask("why?")
        assert not sent
        assert str(ja.load(run, {"mesh.fsdp": 1}, trust=True).ask("why?")) == "yes"


def test_a_run_is_trusted_only_by_the_user_who_trained_it(tmp_path, monkeypatch):
    ja.train(doors_config(steps=0, **{"data.eval": ""}), tmp_path / "run")
    assert ja.load(tmp_path / "run", {"mesh.fsdp": 1}).ask("where")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another"))
    with pytest.raises(ja.UserError, match="two_doors"):
        ja.load(tmp_path / "run").ask("where")


def fetch(address, key, password=""):
    if password:
        raise ValueError(f"{key} was refused at {address}")
    return f"opened with {key}"


async def careless(team, task, *, api_key, login, max_tokens=3):
    said = await team.use(fetch, "http://me:made-up-1@host/v1?key=made-up-2&page=2", api_key)
    await team.use(fetch, "there", key="made-up-3333")
    try:
        await team.use(fetch, "here", "made-up-4444", password="madeup")
    except ValueError:
        await team.ask("helper", login["token"])
    return said + (await team.ask("first", "pick", choices=["1", "2"], max_tokens=max_tokens)).text


def test_no_byte_of_a_run_holds_a_key_and_a_resume_is_given_them_again(checkpoint, tmp_path):
    options = {"api_key": "made-up-5", "login": {"token": "made-up-6"}, "max_tokens": 7}
    with answering(completion("I saw made-up-6")) as (url, sent):
        server = url.replace("://", "://me:made-up-7@") + "/v1?key=made-up-8"
        given = {
            "team_options": options,
            "roles.helper": {"weights": "endpoint", "url": server, "model": "m"},
        }
        config = doors_config(team=careless, steps=1, **given) | {
            "model.name": checkpoint,
            "eval.samples": 2,
        }
        ja.train(config, tmp_path)
        assert ja.train(config | {"steps": 2}, tmp_path).step == 2
        assert sent[0].query == {"key": "made-up-8"}
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert tmp_path / "report.html" in files
    assert [
        file for file in files if any(w in file.read_bytes() for w in (b"made-up", b"madeup"))
    ] == []
    assert "page=2" in (tmp_path / "episodes/000001.jsonl").read_text()
    assert ja.load(tmp_path).config.team_options.max_tokens == 7
    with pytest.raises(ja.UserError, match=r"team_options\.(api_key|login).*Pass it again"):
        ja.load(tmp_path).ask("where")
