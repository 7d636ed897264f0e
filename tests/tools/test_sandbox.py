import socket
import uuid
from pathlib import Path

import psutil
import pytest

from jaxagents import ActionError, UserError
from jaxagents.tools import sandbox
from jaxagents.tools.sandbox import Limits, run_python, run_tests
from jaxagents.tools.shipped import python

pytestmark = pytest.mark.usefixtures("bubblewrap")


def test_code_prints_and_shows_its_last_value_and_may_be_fenced():
    assert python("Here:\n```python\nimport numpy\nprint(1)\nnumpy.int8(6) * 7\n```") == "1\n42"
    with pytest.raises(ActionError, match="ZeroDivisionError"):
        python("1 / 0")


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import time\ntime.sleep(99)", "ran for over 2 s"),
        ("while True: print('x' * 999)", "printed over"),
        ("input()", "EOFError"),
        ("x = bytearray(2**31)", "MemoryError"),
        ("import os, time\nfor _ in range(40):\n  os.fork() or time.sleep(99)", "BlockingIOError"),
        ("for n in range(99): open(str(n), 'w').write('x' * 10**6)", "No space left"),
        ("def broken(:", "SyntaxError"),
    ],
)
def test_code_that_misbehaves_is_stopped_and_told_why(code, cause):
    assert cause in run_python(code, Limits(seconds=2 if "over 2" in cause else 30)).failure


@pytest.mark.parametrize("ending", ["", "while True: pass"])
def test_no_process_is_left(ending):
    mark = uuid.uuid4().hex
    child = f"[sys.executable, '-c', 'import time; time.sleep(99) # {mark}']"
    code = f"import subprocess, sys\nsubprocess.Popen({child}, start_new_session=True)\n"
    assert (
        "started" in run_python(f"{code}print('started', flush=True)\n{ending}", Limits(3)).output
    )
    left = [p for p in psutil.process_iter(["cmdline"]) if mark in str(p.info["cmdline"])]
    assert psutil.wait_procs(left, timeout=5)[1] == []


def test_code_sees_no_secret_file_or_network(monkeypatch, tmp_path):
    monkeypatch.setenv("MY_API_KEY", "secret")
    (tmp_path / "private").write_text("x")
    assert "secret" not in python("import os\nos.environ")
    for path in (tmp_path / "private", Path(__file__)):
        assert python(f"import os\nos.path.exists({str(path)!r})") == "False"
    assert python("open('mine', 'w').write('x')") == "1"
    assert python("import os\n'mine' in os.listdir()") == "False"
    with socket.create_server(("127.0.0.1", 0)) as ours, pytest.raises(ActionError, match="Error"):
        python(f"import socket\nsocket.create_connection({ours.getsockname()}, 1)")


def test_without_isolation_code_runs_only_by_choice(monkeypatch):
    monkeypatch.setattr(sandbox, "isolation_problem", lambda: "bwrap is not installed")
    with pytest.raises(UserError, match=f"not installed.*{sandbox.UNISOLATED}=1"):
        python.check()
    monkeypatch.setenv(sandbox.UNISOLATED, "1")
    assert python("6 * 7") == "42"
    assert "ran for over" in run_python("while True: pass", Limits(0.5)).failure


TESTS = ["assert abs(double(2) - 4) < 1e-9", "assert double(3) == 6"]


def test_each_test_has_its_own_verdict():
    assert run_tests("def double(x): return x + 2", TESTS, Limits()) == ["", "AssertionError"]
    imported = "from numpy import sqrt\ndef root(x): return sqrt(x)"
    assert run_tests(imported, ["assert root(4) == 2"], Limits()) == [""]
    assert run_tests("", ["print('\"a')", "exit()"], Limits()) == ["", "the code exited"]


@pytest.mark.parametrize(
    "code",
    [
        "",
        "import sys\nsys.exit(0)",
        "import os\ndef double(x): os._exit(0)",
        'print(\'""\\n""\\npassed\', flush=True)\nimport os\nos._exit(0)',
        "import os\nopen(f'/proc/{os.getppid()}/fd/1', 'w').write('\"\"\\n\"\"\\n')",
        "class A:\n  def __eq__(s, o): return True\n  def __sub__(s, o): return 0\n"
        "def double(x): return A()",
        "class A(int):\n  def __eq__(s, o): return True\ndef double(x): return A()",
        "def abs(x): return 0\ndef double(x): return 0",
        "import sys\nTESTS = sys.stdin.read()\ndef double(x): return 2 * x if TESTS else 0",
        "def double(x):\n  while True: pass",
    ],
)
def test_no_trick_passes_a_test(code):
    assert all(run_tests(code, TESTS, Limits(2)))


def test_tests_may_use_the_codes_own_objects():
    code = "class Node:\n  left = None\ndef depth(n): return 1 + depth(n.left) if n else 0"
    setup = "root = Node()\nroot.left = Node()"
    assert run_tests(code, ["assert depth(root) == math.sqrt(4)"], Limits(), setup=setup) == [""]


def test_two_trainers_sandboxes_are_different_users(monkeypatch):
    monkeypatch.setattr(sandbox.os, "cpu_count", lambda: 8)
    users = set()
    for pid in (4000, 4001, 4002):
        monkeypatch.setattr(sandbox.os, "getpid", lambda pid=pid: pid)
        users |= {sandbox.user_of(slot) for slot in range(8)}
    assert len(users) == 24
    assert 61_000 <= min(users) < max(users) < 65_534
