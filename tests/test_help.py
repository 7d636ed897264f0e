"""What `help()` shows of the plain data and of the names that a team's author uses."""

import dataclasses
import doctest
import inspect
import re

import pytest

import jaxagents as ja
from jaxagents.types import engine, errors, tree

MODULES = (engine, errors, tree)
CLASSES = [
    value
    for module in MODULES
    for _, value in inspect.getmembers(module, inspect.isclass)
    if value.__module__ == module.__name__
]
NAMES = [*CLASSES, ja.Team, ja.Branching, ja.Plan, ja.Fork, ja.Demonstration, ja.tool, ja.trimmable]
INTERNAL_FIELDS = {
    ja.Reply: {"spoken", "prefix", "tokenizer", "calls", "malformed"},
    ja.Reward: {"scored_apart"},
    ja.Tree: {"is_local"},
    ja.Call: {"inputs", "kept", "routes"},
}


@pytest.mark.parametrize("value", NAMES, ids=lambda value: value.__name__)
def test_a_docstring_explains_each_argument_and_has_an_example(value):
    arguments = set()
    if dataclasses.is_dataclass(value) or inspect.isfunction(value):
        arguments = inspect.signature(value).parameters.keys() - INTERNAL_FIELDS.get(value, set())
    assert arguments <= set(re.findall(r"^ +(\w+): ", value.__doc__, re.M))
    assert "Example:" in value.__doc__


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_the_examples_print_what_they_show(module):
    results = doctest.testmod(module)
    assert results.attempted > 0 == results.failed
