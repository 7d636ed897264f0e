"""An edit to a reward is noticed wherever its value lives, and state is no edit."""

import sys

import pytest

from jaxagents.config.fingerprint import Fingerprint

IMPORTS = "import re, types, numpy as np\nfrom functools import partial\n"
PAYER = """
class Payer:
    def __init__(self, bonus): self.bonus, self.calls, self.seen = bonus, 0, {}
    def __call__(self):
        self.calls += 1
        self.seen[self.calls] = 1
        return self.bonus
"""


def defined(code):
    space = {"__name__": "notebook"}
    exec(IMPORTS + code, space)
    return space["reward"]


@pytest.mark.parametrize(
    "code",
    [
        "prices = {'a': X}\ndef reward(): return prices['a']",
        "prices = np.array([X])\ndef reward(): return prices[0]",
        "pattern = re.compile('X')\ndef reward(): return pattern.match('1')",
        "args = types.SimpleNamespace(bonus=X)\ndef reward(): return args.bonus",
        "def make(prices): return lambda: prices[0]\nreward = make([X])",
        "reward = partial(lambda bonus: bonus, X)",
        "reward = partial(lambda pay: pay(), pay=lambda: X)",
        PAYER + "reward = Payer(X)",
        PAYER + "reward = Payer(X).__call__",
        "class A:\n    _bonus = X\n    def __call__(self): return self._bonus\nreward = A()",
        "class A:\n    @property\n    def b(self): return X\ndef reward(): return A().b",
    ],
)
def test_an_edit_changes_the_digest(code):
    first, again, edited = (Fingerprint([defined(code.replace("X", n))]).digest for n in "112")
    assert first == again != edited


@pytest.mark.parametrize(
    "code",
    [
        "CACHE = {}\ndef reward(): CACHE[len(CACHE)] = 1",
        "calls = 0\ndef reward():\n    global calls\n    calls += 1",
        "def make(log): return lambda: log.append(1)\nreward = make([])",
        "def make():\n    return lambda: 0 and never\n    never = 1\nreward = make()",
        PAYER + "reward = Payer(1)",
    ],
)
def test_running_the_code_does_not(code):
    before = Fingerprint([reward := defined(code)]).digest
    reward()
    assert Fingerprint([reward]).digest == before


def test_a_module_that_a_function_imports_counts_and_is_not_run(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    reward, digests = defined("def reward():\n    from prices import paid\n    return paid"), set()
    for paid in ("1", "22"):
        (tmp_path / "prices.py").write_text(f"paid = {paid}")
        digests.add(Fingerprint([reward]).digest)
    assert len(digests) == 2
    assert "prices" not in sys.modules


def test_a_new_key_is_no_edit():
    code = "API_KEY = 'made-up-X'\ndef reward(): return API_KEY"
    assert len({Fingerprint([defined(code.replace("X", n))]).digest for n in "12"}) == 1
