"""Python source parses whatever a garbage collection does meanwhile."""

import ast
import gc

import pytest

from jaxagents.config.overrides import parse_flags
from jaxagents.config.source import files_digest, function_digest
from jaxagents.data.formats.printed import parse_printed
from jaxagents.scorers import code
from jaxagents.scorers.game24 import makes_24
from jaxagents.support.garbage import safe_parsing


class Reward:
    """Python finds the source of a class by parsing its file."""

    def __call__(self, episode, task):
        return 1


PARSERS = {
    "file": lambda: files_digest([makes_24, Reward()]),
    "class": lambda: function_digest(Reward()),
    "setting": lambda: parse_flags({"log.profile_steps": "[2, 3]"}),
    "cell": lambda: parse_printed("['Paris', 'Lyon']"),
    "program": lambda: ast.dump(code._parse_python("def double(x): return 2 * x")),
    "expression": lambda: makes_24("(1 + 3) * (2 + 4)", [1, 2, 3, 4]),
}


@pytest.mark.parametrize("parse", PARSERS.values(), ids=PARSERS)
def test_a_collection_may_parse_too(parse):
    def as_a_traceback_does(phase, info):
        ast.parse("1")

    expected, thresholds = parse(), gc.get_threshold()
    gc.callbacks.append(as_a_traceback_does)
    gc.set_threshold(1, 10**9, 10**9)
    try:
        assert parse() == expected
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(as_a_traceback_does)


def test_the_collector_is_left_as_it_was():
    with pytest.raises(SyntaxError), safe_parsing():
        with safe_parsing():
            pass
        assert not gc.isenabled()
        ast.parse("(")
    assert gc.isenabled()
