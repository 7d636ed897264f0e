"""An edit to a function's file is noticed from its text, and so are the roles that it names."""

from functools import partial

import pytest

from jaxagents.config.functions import import_file
from jaxagents.config.source import files_digest, function_digest, strings_in

PAYER = "class Payer:\n    def __call__(self):\n        return X\n"


@pytest.fixture
def reward_in(tmp_path):
    def reward_in(code, name="code"):
        (tmp_path / f"{name}.py").write_text(f"from functools import partial, cache\n{code}\n")
        return import_file(tmp_path / f"{name}.py").reward

    return reward_in


@pytest.mark.parametrize(
    "code",
    [
        "PRICES = {'a': X}\ndef reward(): return PRICES['a']",
        "def make(prices): return lambda: prices[0]\nreward = make([X])",
        "reward = partial(lambda bonus: bonus, X)",
        "@cache\ndef reward(): return X",
        PAYER + "reward = Payer()",
        PAYER + "reward = Payer().__call__",
    ],
)
def test_an_edit_changes_the_digest_and_a_comment_or_a_move_does_not(code, reward_in):
    first = files_digest([reward_in(code.replace("X", "1"))])
    assert files_digest([reward_in(code.replace("X", "1") + "  # Why.", "moved")]) == first
    assert files_digest([reward_in(code.replace("X", "22"))]) != first


def test_a_function_is_known_by_its_own_text_in_any_file(reward_in):
    first = function_digest(reward_in("def reward(): return 1"))
    assert function_digest(reward_in("STEPS = 9\ndef reward(): return 1", "other")) == first
    assert function_digest(reward_in('def reward(): "Pays."; return 1', "described")) == first
    assert function_digest(reward_in("def reward(): return 2", "third")) != first


def test_functions_with_no_source_are_no_error():
    typed = eval("lambda: 'role'")
    assert files_digest([typed, len, partial(max, 1)]) == files_digest([])
    assert strings_in([typed, len]) == set()
    assert function_digest(typed) != function_digest(len)


def test_strings_come_from_a_function_and_what_it_names_but_not_the_rest_of_its_file(reward_in):
    code = """
ROLES = ("critic",)
def helper(number): return f"solver_{number}"
def reward(): return "editor", ROLES, helper(1)
def get_config(): return {"roles": {"editr": {}}}
"""
    assert strings_in([reward_in(code)]) == {"editor", "critic", "solver_"}
