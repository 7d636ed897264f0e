"""No secret leaves the process, nothing else is taken for one, and masking changes no result."""

import json
import subprocess
import traceback
from functools import partial

import httpx
import pytest

import jaxagents as ja
from jaxagents.assembly.models import Models, model_folders
from jaxagents.assembly.setup import Setup
from jaxagents.cli import main
from jaxagents.config.recipes import build_config
from jaxagents.training.examples import checked_rows
from tests.digits import DIGITS, digits_config, guess, numbers
from tests.logs import prompt_of
from tests.quick import command, lines

# Each key is planted in another way, and all of them hold the word that the test looks for.
RECIPE = """
import logging, os
from dataclasses import dataclass
import jaxagents as ja
from tests.digits import DIGITS, digits_config

@dataclass
class Client:
    password: str

def connect(password):
    return password

def service(question, keys):
    if question.endswith("3"):
        raise ja.Outage(f"503 for {keys}")
    if question.endswith("4"):
        raise ValueError(f"bad request for {keys}")
    return keys

async def team(team, task, *, auth_token="PLANTED-default", **options):
    passed = await team.use(connect, "PLANTED" + "-argument")
    variables = [os.environ[name] for name in ("OTHER_API_KEY", "LICENCE_FILE", "JUDGE")]
    bare = options["url"].split(":")[2].split("@")[0], options["url"].split("=")[1]
    keys = f"{auth_token} {passed} {options} {variables} {bare}"
    if task.question == "crash":
        logging.getLogger("a.library").error("giving up on %s", keys)
        raise RuntimeError(f"crashed with {keys}")
    found = await team.use(service, task.question, keys)
    reply = await team.ask("agent", ja.trimmable(passed), task.question, choices=DIGITS)
    return f"{reply.text} {found}"

def reward(episode, task):
    return int(episode.result[0]) / 9

def get_config():
    return digits_config(**{
        "team": team,
        "reward": reward,
        "model.name": os.environ["MODEL"],
        "data": {"train": "train.csv", "eval": "test.csv"},
        "roles.judge": {"weights": "endpoint", "url": "http://127.0.0.1:9", "model": "never-asked"},
        "roles.judge.key_variable": "JUDGE",
        "team_options.client": Client("PLANTED-object"),
        "redact": ["team_options.licence", "LICENCE_FILE"],
        "log.trees": 8,
    })
"""
VARIABLES = {
    "OTHER_API_KEY": "PLANTED-variable",
    "LICENCE_FILE": "PLANTED-declared-variable",
    "JUDGE": "PLANTED-key-variable",
}
FLAGS = [
    "--config.team_options.api_key=PLANTED-conventional",
    "--config.team_options.serper_key=PLANTED4f9a07c2e81b",
    "--config.team_options.url=http://me:PLANTED-password@127.0.0.1/v1?key=PLANTED-query",
    "--config.team_options.licence=PLANTED-declared",
    "--config.mesh.fsdp=1",
]


@pytest.mark.long
def test_no_output_of_any_command_holds_a_planted_key(checkpoint, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    for name, value in (VARIABLES | {"MODEL": checkpoint}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "recipe.py").write_text(RECIPE)
    for name, start in (("train", 10), ("test", 20)):
        rows = "".join(f"q{number},9\n" for number in range(start, start + 8))
        (tmp_path / f"{name}.csv").write_text("question,answer\n" + rows)
    (tmp_path / "asked.txt").write_text("q1\nq3\nq4\n")
    again = [*FLAGS, "--config.team_options.client={'password': 'PLANTED-object'}"]
    printed = {}

    def run(name, *words, status=0):
        done = subprocess.run(command(*words), capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        printed[name] = done.stdout + done.stderr

    run("train", "train", "recipe.py", "--workdir", "run", *FLAGS)
    run("eval", "eval", "run", "--show", "--items", "items", "--episodes", "episodes", *again)
    run("ask", "ask", "run", "--file", "asked.txt", "--show", *again)
    run("crash", "ask", "run", "crash", *again, status=1)
    assert main(["report", "run", "--out", "page.html"]) == 0
    serve = command("serve", "run", "--port", "0", *again)
    with subprocess.Popen(serve, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as up:
        try:
            url = json.loads(up.stdout.readline())["base_url"] + "/chat/completions"
            for question, stream in (("q1", False), ("q2", True), ("q3", False), ("q4", False)):
                messages = [{"role": "user", "content": question}]
                body = {"model": "team", "messages": messages, "stream": stream}
                printed[question] = httpx.post(url, json=body, trust_env=False, timeout=100).text
            body["messages"] = [{"role": "user", "content": "crash"}]
            assert httpx.post(url, json=body, trust_env=False, timeout=100).status_code == 500
        finally:
            up.terminate()
        printed["serve"] = up.stderr.read()

    assert {name: text for name, text in printed.items() if "PLANTED" in text} == {}
    assert [name for name, text in printed.items() if "*" * 12 not in text] == []
    written = {file.name: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    files = (file for file in tmp_path.rglob("*") if file.is_file() and "recipe" not in file.name)
    assert [file for file in files if b"PLANTED" in file.read_bytes()] == []
    for name in ("items", "episodes", "page.html", "report.html", "000001.jsonl"):
        assert b"*" * 12 in written[name]


def refusing(question, api_key):
    raise ja.Outage(f"the service refused {api_key}")


async def calls_a_service(team, task, api_key):
    await team.use(refusing, task.question, api_key)


async def crashes(team, task, api_key):
    raise OSError(13, "Permission denied", api_key)


async def passes_it_on(team, task, api_key):
    return await guess(team, task) + api_key


@pytest.mark.parametrize("team", [calls_a_service, crashes, passes_it_on])
def test_an_error_that_reaches_a_program_quotes_no_key(team, tmp_path, capsys):
    key = "made-up-" + "31"
    config = digits_config(team=partial(team, api_key=key))
    trainer = ja.Trainer.from_recipe(config)
    for action in (partial(ja.train, config, tmp_path), trainer.take_step, trainer.evaluate):
        with pytest.raises(ja.UserError, match=r"\*{10}") as caught:
            action()
        assert key not in "".join(traceback.format_exception(caught.value))
    assert key not in capsys.readouterr().err


def test_a_refused_setting_is_not_quoted_with_its_key(capsys):
    assert main(["eval", "mhgpo:demo", "--config.steps=http://me:made-up-8@host"]) == 1
    assert "made-up" not in capsys.readouterr().err


async def with_options(team, task, **options):
    return await guess(team, task)


def test_an_ordinary_option_is_stored_and_need_not_be_given_again(tmp_path):
    options = {"memory_key": "chat_history", "close_token": "</answer>"}
    ja.train(digits_config(team=with_options, team_options=options, steps=0), tmp_path)
    loaded = ja.load(tmp_path, {"mesh.fsdp": 1})
    assert loaded.config.team_options.to_dict() == options
    assert loaded.ask("1") in DIGITS


def test_a_declaration_that_names_nothing_is_refused(tmp_path):
    config = digits_config(team=with_options, team_options={"licence": "made-up"})
    with pytest.raises(ja.UserError, match="Entry 1 is neither"):
        ja.train(config | {"redact": ["team_options.license"]}, tmp_path)


def unlock(password):
    return "open"


async def tries_passwords(team, task):
    said = await team.ask("agent", task.question, choices=["1 2 3 4", "5 6 7 8"])
    for password in (task.id, said.text, "made-up-9"):
        await team.use(unlock, password)
    return said.text[0]


def test_what_a_task_or_a_model_supplied_is_no_secret(tmp_path):
    ja.train(digits_config(team=tries_passwords, steps=1), tmp_path)
    tree = lines(tmp_path / "episodes/000001.jsonl")[0]
    passwords = {use["arguments"][0][0] for use in tree["tools"]}
    replies = {call["reply"] for call in tree["calls"]}
    assert passwords == {tree["task"]["id"], *replies, "*********"}
    assert replies <= {"1 2 3 4", "5 6 7 8"}


async def quotes_its_key_at_times(team, task, api_key):
    quoted = api_key if task.question[-1] in "01" else ""
    return (await team.ask("agent", f"{task.question} {quoted}", choices=DIGITS)).text


def test_a_warm_start_skips_and_counts_episodes_that_were_masked(tmp_path, capsys):
    config = digits_config(team=quotes_its_key_at_times, steps=1, **{"log.trees": 8})
    ja.train(config, tmp_path, {"team_options.api_key": "7 7 7 7 7"})
    trees = lines(tmp_path / "episodes/000001.jsonl")
    spoilt = [tree for tree in trees if "***" in prompt_of(tree, tree["calls"][0])]
    assert len(spoilt) == 2
    built = build_config(digits_config())
    rollouts = Setup(built).training_rollouts(Models(model_folders(built), built).chats)
    rows, _ = checked_rows(str(tmp_path), rollouts)
    prompts = [rollouts.vocabulary("").decode(call.prompt) for row in rows for call in row()]
    assert prompts
    assert not any("1 0 0" in prompt or "1 0 1" in prompt for prompt in prompts)
    assert "8 episodes are skipped" in capsys.readouterr().err


@pytest.mark.parametrize("field", ["id", "question"])
def test_masking_the_tasks_leaves_the_gain_as_it_is(field, tmp_path):
    tasks = [ja.Task(f"{task.question} 0", id=task.id) for task in numbers(200, 212)]
    options = {"api_keys": [getattr(task, field) for task in tasks]}
    if field == "question":
        tasks = [ja.Task(task.question, id="same") for task in tasks]
    settings = {"data.eval": tasks, "team_options": options, "optimizer.learning_rate": 1e-2}
    ja.train(digits_config(team=with_options, **settings), tmp_path)
    assert len({item[field] for item in lines(tmp_path / "evals/000000.jsonl")}) == 1
    start, end = lines(tmp_path / "evals.jsonl")
    assert end["gain"] == pytest.approx(end["score"] - start["score"])
