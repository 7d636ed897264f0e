import asyncio
import random
import runpy
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path

import psutil
import pytest

import jaxagents as ja
from jaxagents import Fork, Plan, Task, UserError
from jaxagents.assembly.method import Method
from jaxagents.config.recipes import build_config
from jaxagents.config.roles import Role
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.runner import roll_out
from jaxagents.tools import folders, sandbox
from jaxagents.tools.shell import Shell
from tests.quick import command, lines
from tests.scripted import Scripted, roll, tool_call

pytestmark = pytest.mark.usefixtures("bubblewrap")
ROOMY = Role(max_prompt_tokens=20_000, max_tokens=200)


@pytest.fixture(autouse=True)
def disk(tmp_path, monkeypatch):
    """Where workspaces go. No test may leave one behind."""
    (folder := tmp_path / "disk").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    assert list(folder.glob("jaxagents-*")) == []


@pytest.fixture
def done(monkeypatch):
    """Counts the commands that really ran, and the snapshots."""
    counts, run, snapshot = Counter(), Shell.run, Shell.snapshot

    def counted_run(self, command, **options):
        counts[command] += 1
        return run(self, command, **options)

    def counted_snapshot(self):
        counts["snapshot"] += 1
        return snapshot(self)

    monkeypatch.setattr(Shell, "run", counted_run)
    monkeypatch.setattr(Shell, "snapshot", counted_snapshot)
    return counts


def results(chat, *commands, files=None, **options):
    async def team(team, task):
        shell = team.workspace(files, **options)
        return [await shell.run(command) for command in commands]

    ((episode,),) = (tree.episodes for tree in roll(chat, team)[0])
    assert episode.error == ""
    return episode.result


def stamping(prompt, rng):
    return tool_call("shell", command=f"echo {rng.randrange(10**9)} $(date +%s%N) | tee -a log")


async def thirty_turns(team, task):
    await team.agent("coder", task.question, tools=[team.workspace()], turns=30)


@pytest.mark.parametrize(("turn", "snapshots"), [(20, 1), (0, 0)])
def test_thirty_turns_that_print_the_time_fork(chat, done, turn, snapshots):
    logs = {}

    async def reward(episode, task):
        logs[episode] = (await episode.workspaces[0].run("cat log")).output.splitlines()
        return 0

    fork = Fork(3, "coder", turn)
    (tree,), _ = roll(chat, thirty_turns, fork, script=stamping, reward=reward, default_role=ROOMY)
    for episode in tree.episodes:
        assert logs[episode] == [use.result.output.strip() for use in episode.tools]
    distinct = [len(set(at_turn)) for at_turn in zip(*logs.values(), strict=True)]
    assert distinct == [1] * turn + [3] * (30 - turn)
    assert (done.pop("snapshot", 0), done.pop("cat log")) == (snapshots, 3)
    assert list(done.values()) == [1] * (turn + 3 * (30 - turn))


def test_a_blocking_agent_and_a_blocking_reward_use_it_from_their_threads(chat, done):
    async def team(team, task):
        shell = team.workspace()
        stamp = await asyncio.to_thread(lambda: asyncio.run(shell.run("date +%N | tee stamp")))
        reply = await team.ask("coder", stamp.output)
        await asyncio.to_thread(lambda: asyncio.run(shell.run(f"echo {reply} >> stamp")))
        return stamp.output + reply.text

    def reward(episode, task):
        return asyncio.run(episode.workspaces[0].run("cat stamp")).output.strip() == episode.result

    (tree,), _ = roll(chat, team, Fork(3), reward=reward)
    assert [episode.reward.outcome for episode in tree.episodes] == [1] * 3
    assert (done["date +%N | tee stamp"], done["snapshot"]) == (1, 1)


def test_files_last_and_processes_do_not(chat, tmp_path):
    (source := tmp_path / "source/inner").mkdir(parents=True)
    (source / "a.txt").write_text("one\n")
    mark = uuid.uuid4().hex
    first, second = results(
        chat,
        f"echo two >> inner/a.txt; cd inner; X=1; setsid bash -c 'sleep 99; : {mark}' & exit 3",
        "cat inner/a.txt; echo $PWD $X >&2; yes | head -1; python -c 'import numpy'",
        files=source.parent,
    )
    assert (first.status, second.status, second.output) == (3, 0, "one\ntwo\n/workspace\ny\n")
    assert (source / "a.txt").read_text() == "one\n"
    left = [p for p in psutil.process_iter(["cmdline"]) if mark in str(p.info["cmdline"])]
    assert psutil.wait_procs(left, timeout=5)[1] == []


def test_it_sees_no_host_file_no_other_workspace_and_no_network(chat, tmp_path, disk, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "hunter2")
    (tmp_path / "private").write_text("hunter2")

    async def team(team, task):
        await team.workspace({"theirs": "hunter2"}).run("true")
        (theirs,) = disk.rglob("theirs")
        connect = f"import socket; socket.create_connection({ours.getsockname()}, 1)"
        tries = [f"cat {tmp_path}/private", f"cat {theirs}", f"cat {__file__}", "touch /usr/x /x"]
        shell = team.workspace()
        assert "hunter2" not in (await shell.run("env")).output
        return [await shell.run(words) for words in (*tries, f'python -c "{connect}"')]

    with socket.create_server(("127.0.0.1", 0)) as ours:
        (tree,), _ = roll(chat, team)
    assert [result.status for result in tree.episodes[0].result] == [1] * 5
    assert "ConnectionRefused" in tree.episodes[0].result[-1].output


def test_links_lead_no_snapshot_and_no_reward_outside(chat, tmp_path, disk):
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").write_text("hunter2")
    before = (outside / "secret").stat()
    plant = f"ln -s {outside} folder; ln -s {outside}/secret test.py; mkfifo pipe; mkdir -m 0 shut"

    async def team(team, task):
        shell = team.workspace()
        await shell.run(plant)
        await team.ask("coder", "x")
        return await shell.run("cat test.py folder/secret; ls")

    async def reward(episode, task):
        assert not [path for path in disk.rglob("secret") if not path.parent.is_symlink()]
        shell = episode.workspaces[0]
        seen = await shell.run("cp /hidden/test.py .; cat test.py", hidden={"test.py": "changed"})
        return "hunter2" in seen.output

    (tree,), _ = roll(chat, team, Fork(3), reward=reward)
    for episode in tree.episodes:
        assert episode.result.output.count("No such file") == 2
        assert episode.result.output.endswith("folder\npipe\nshut\ntest.py\n")
        assert episode.reward.outcome == 0
    after = (outside / "secret").stat()
    assert (after.st_ctime_ns, after.st_uid) == (before.st_ctime_ns, before.st_uid)


def test_hidden_tests_are_there_for_one_command_and_cannot_be_changed(chat):
    async def team(team, task):
        shell = team.workspace({"calc.py": "open('/hidden/test.py', 'w')\n"})
        await team.ask("coder", "x")
        return (await shell.run("ls /hidden || mkdir /hidden")).status

    async def reward(episode, task):
        shell = episode.workspaces[0]
        ran = await shell.run("python < /hidden/test.py", hidden={"test.py": "import calc"})
        return ("Read-only" in ran.output) + (await shell.run("test -e /hidden")).status

    (tree,), _ = roll(chat, team, Fork(2), reward=reward)
    assert [(e.result, e.reward.outcome) for e in tree.episodes] == [(1, 2)] * 2


@pytest.mark.parametrize(
    ("words", "limit", "says"),
    [
        ("echo begun; sleep 99", {"seconds": 1}, "begun\n[The command was stopped, as it ran for"),
        ("seq 99999", {"output_bytes": 40}, "bytes of output are left out.]\n"),
        ("yes", {"output_bytes": 40}, "stopped, as it printed over 64 MB"),
        ("cat /dev/zero > big", {"disk_megabytes": 2}, "over its limit of 2 MB"),
        ("while :; do seq 99999 > $RANDOM; done", {"disk_megabytes": 2}, "it filled the disk"),
        ("python -c 'bytearray(2**30)'", {"megabytes": 500}, "MemoryError"),
        ("sh -c 'for n in $(seq 40); do sleep 9 & done'", {"processes": 8}, "fork"),
    ],
)
def test_each_limit_gives_a_clear_result(chat, words, limit, says):
    met, after = results(chat, words, "rm -f *; echo well", **limit)
    assert says in str(met)
    assert len(met.output) < 400
    assert (after.output, after.status) == ("well\n", 0)


def test_a_full_workspace_takes_no_more_until_files_are_deleted(chat):
    fill = "head -c 900000 /dev/zero | tee a b > c"
    _, refused, _, taken = results(chat, fill, "seq 9 > d", "rm a b", "seq 9 > d", disk_megabytes=1)
    assert ("File too large" in refused.output, taken.status) == (True, 0)


def test_a_root_file_system_replaces_the_machines_programs(chat, tmp_path):
    root = tmp_path / "root"
    libraries = subprocess.check_output(["ldd", "/bin/sh"], text=True).split()
    for name in ("/bin/sh", *(word for word in libraries if word.startswith("/"))):
        (root / name[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(name, root / name[1:])
    (root / "release").write_text("ours\n")
    (root / "escape").symlink_to("/usr")
    listing = "read word < /release; echo $word $PWD * /escape/* /usr/b*; : > /bin/x"
    _, seen = results(chat, ": > made", listing, files={"given": ""}, root=root)
    assert seen.output.startswith("ours /workspace given made /escape/* /usr/b*\n")
    assert "Read-only" in seen.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"files": {"../x": ""}}, "a path inside it"),
        ({"files": {"a": "", "a/b": ""}}, "also a file"),
        ({"files": {"x": 1}}, "text or bytes"),
        ({"files": "nowhere"}, "does not exist"),
        ({"root": Path(__file__).parent}, "no /bin/sh"),
        ({"second": 1}, "Did you mean 'seconds'"),
        ({"seconds": 0}, "above zero"),
        ({"files": {"x": "x" * 2**21}, "disk_megabytes": 1}, "Raise its disk_megabytes"),
    ],
)
def test_a_bad_workspace_is_refused(chat, options, message):
    with pytest.raises(UserError, match=message):
        results(chat, "true", **options)


def test_without_isolation_it_runs_only_by_choice(chat, monkeypatch):
    monkeypatch.setattr(sandbox, "isolation_problem", lambda: "bwrap is not installed")
    with pytest.raises(UserError, match="not installed"):
        results(chat, "true")
    monkeypatch.setenv(sandbox.UNISOLATED, "1")
    assert results(chat, "echo b >> a", "cat a", files={"a": "a"})[1].output == "ab\n"


def test_an_error_in_the_team_leaves_nothing_on_disk(chat, disk):
    async def team(team, task):
        shell = team.workspace()
        for turn in range(3):
            await shell.run(f"echo {await team.ask('coder', str(turn))} > x")
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        roll(chat, team, Fork(3, "coder", 1))
    for _ in range(100):  # A command that was under way runs to its end first.
        time.sleep(0.1 if list(disk.glob("jaxagents-*")) else 0)


KILLED = """
import os, signal
from tests.training.test_training import doors_config

async def team(team, task):
    shell = team.workspace()
    await shell.run("date > x")
    reply = await team.ask("first", task.question, choices=list("0123"))
    await shell.run("date > y")
    if os.environ.get("DIES"):
        os.kill(os.getpid(), signal.SIGKILL)
    return reply.text

def get_config():
    own = {"steps": 3, "data.eval": "", "checkpoint.every": 1, "rollout.tasks": 2}
    return doors_config(team=team, reward=lambda episode, task: int(episode.result), **own)
"""


@pytest.mark.long
def test_a_resume_removes_what_a_killed_run_left_but_not_a_live_ones(tmp_path, disk, monkeypatch):
    (recipe := tmp_path / "recipe.py").write_text(KILLED)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    train = command("train", recipe, "--workdir", tmp_path / "run")
    subprocess.run([*train, "--config.steps=1"], check=True, capture_output=True)
    monkeypatch.setenv("DIES", "1")
    assert subprocess.run(train, capture_output=True).returncode == -9
    time.sleep(0.5)
    assert list(disk.rglob("x"))
    monkeypatch.delenv("DIES")
    live = folders.new_folder()
    subprocess.run(train, check=True, capture_output=True)
    assert list(disk.glob("jaxagents-*")) == [live.parent]
    assert len(lines(tmp_path / "run/metrics.jsonl")) == 3
    folders.remove_folder(live)


@pytest.mark.long
def test_mini_swe_agent_trains_through_the_gateway_with_a_fork_in_mid_episode(
    chat, checkpoint, done, tmp_path, monkeypatch
):
    monkeypatch.setenv("MSWEA_GLOBAL_CONFIG_DIR", str(tmp_path))
    example = Path(__file__).parents[3] / "examples/agents/mini_swe.py"
    assert len(example.read_text().splitlines()) < 40

    def capable(prompt, rng):
        edit = f"sed -i 's/return x/return x + {rng.choice([1, 2])}/' calc.py # {rng.random()}"
        plan = ["date +%N; cat calc.py", "date +%N > stamp", edit, f"echo {SUBMIT}"]
        return tool_call("bash", command=plan[prompt.count('"returncode"')])

    settings = {
        "model.name": checkpoint,
        "data.train": [Task("Make f in calc.py add 1 to x.", 6)],
        "branching.rule": lambda branching: [Plan((Fork(6, "coder", turn=2),))],
        "role": {"max_prompt_tokens": 5000, "max_tokens": 200},
        "rollout.tasks": 1,
        "loss.kl": 0,
        "mesh.fsdp": 1,
    }
    recipe, engine = (
        runpy.run_path(str(example))["get_config"](),
        Scripted(chat.vocabulary, capable),
    )
    result = ja.Trainer.from_recipe(recipe, settings, engine=engine).take_step()
    (tree,) = result.trees
    assert [episode.result for episode in tree.episodes] == ["Submitted"] * 6
    assert (len(tree.calls), done["snapshot"], done["date +%N > stamp"]) == (2 + 6 * 2, 1, 1)
    for episode in tree.episodes:
        is_right = "x + 1" in episode.calls[2].reply.calls[0].arguments["command"]
        assert episode.reward.outcome == is_right
        assert (result.credits[episode.calls[2]].advantage > 0) == is_right
    assert result.metrics["grad_norm"] > 0


SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


def test_ordinary_commands_work_even_in_a_private_folder(chat, tmp_path):
    (private := tmp_path / "private").mkdir(mode=0o700)
    pool = (
        "import multiprocessing as m, socket; m.Pool(2).close(); socket.gethostbyname('localhost')"
    )
    commands = ["chmod 0 .", "whoami > /dev/stderr", f'python -c "{pool}"']
    ran = results(chat, *commands, files=private)
    assert [str(result) for result in ran] == ["[no output]", "agent\n", "[no output]"]


def test_a_counterfactual_keeps_the_calls_before_it_though_commands_print_the_time(chat):
    async def team(team, task):
        last = await team.agent("coder", "Go.", tools=[team.workspace()], turns=3)
        await team.ask("closer", "Close.")
        return sum(last.ids)

    rules = {"credit.rule": "none", "roles.closer.credit": "counterfactual", "branching.group": 2}
    config = RolloutConfig(team, lambda e, task: e.result, {"": chat}, default_role=ROOMY)
    # Its replies depend on its prompts, as a model's do.
    engine = Scripted(chat.vocabulary, lambda prompt, rng: stamping(prompt, random.Random(prompt)))
    (tree,) = roll_out(config, engine, Method(build_config(rules)).rollouts(1, [Task("q")]))
    for episode in tree.episodes:
        assert list(episode.counterfactuals.values()) == [episode.reward.outcome]


@pytest.mark.parametrize("sibling", [0, 2])
def test_workers_that_share_a_workspace_run_in_order_and_can_be_forked(chat, sibling):
    async def team(team, task):
        shell = team.workspace()

        async def note(word: str):
            """Notes a word."""
            return await shell.run(f"echo {word} >> log; cat log")

        worker = team.subagent("worker", tools=[note], turns=1)
        await team.agent("boss", "Go.", tools=[worker], turns=1)
        return (await shell.run("cat log")).output.split()

    def script(prompt, rng):
        if "Notes a word" in prompt:
            return "".join(tool_call("note", word=str(rng.random())) for _ in range(2))
        return "".join(tool_call("worker", task=str(n)) for n in range(3))

    fork = Fork(3, "worker", sibling=sibling)
    (tree,), _ = roll(chat, team, fork, script=script, default_role=ROOMY)
    distinct = [len(set(words)) for words in zip(*(e.result for e in tree.episodes), strict=True)]
    assert distinct == [1] * 2 * sibling + [3] * 2 * (3 - sibling)


def test_turnwise_takes_its_snapshot_after_parallel_roles(chat):
    async def team(team, task):
        shell = team.workspace()
        await team.gather(team.ask("a", "x"), team.ask("b", "y"))
        await shell.run("date +%N")
        await team.ask("a", "z")
        await shell.run("true")

    (tree,), _ = roll(chat, team, plans=[Plan(best_of=2)])
    assert [episode.status for episode in tree.episodes] == ["done"] * 4


def test_a_reward_finds_workspaces_in_the_programs_order(chat):
    async def team(team, task):
        async def child(pause):
            await team.use(time.sleep, pause)
            await team.workspace({"pause": str(pause)}).run("true")

        await team.gather(child(0.2), child(0))

    async def reward(episode, task):
        return float((await episode.workspaces[0].run("cat pause")).output)

    assert roll(chat, team, reward=reward)[0][0].episodes[0].reward.outcome == 0.2
