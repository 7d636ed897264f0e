"""A generated world in which a tiny model can learn to collaborate, on texts or on programs.

A text retells two facts about a person. A program multiplies a number, and then adds, subtracts or
multiplies, which the question names by a word.
"""

from itertools import product

import numpy as np

from jaxagents.demo.worlds.houses import PUPILS, VALUES
from jaxagents.types.tree import Passage, Task

SECTIONS = {"town": "the home of {} is {} .", "pet": "a friend to {} was {} ."}
OPERATORS = {"raise": "+", "lower": "-", "scale": "*"}
HELPER = "def g ( x ) : return x * {}"
MAIN = "def f ( x ) : return g ( x ) {} {}"

WORDS = [
    *PUPILS,
    *(word for topic in SECTIONS for word in (topic, *VALUES[topic])),
    *" ".join([*SECTIONS.values(), HELPER, MAIN]).replace("{}", "").split(),
    *OPERATORS,
    *OPERATORS.values(),
    *("times", "helper1", "main", "assert", "planner", "reviewer", "tester", "agent"),
    *(f"{maker}{number}" for maker in ("writer", "coder") for number in (1, 2, 3)),
    *("plan", "draft", "repair", "integrate", "review", "confirm", "probe", "lint", "test"),
    *("finalize", "handoff", "wait", "unplanned", "open", "drafted", "accepted", "flagged"),
    *("invalid", "conflicting", "redundant"),
]


def _split(tasks: list[Task], split: str, held_out: int) -> list[Task]:
    """Returns one split of the shuffled tasks. `test` and `tune` each have `held_out` of them."""
    order = np.random.default_rng(0).permutation(len(tasks))
    test, tune, train = np.split(order, [held_out, 2 * held_out])
    return [tasks[index] for index in {"test": test, "tune": tune, "train": train}[split]]


def texts(split: str) -> list[Task]:
    """Returns a split of the writing tasks. Each one's source is also its only passage."""
    tasks = []
    for name, town, pet in product(PUPILS, *(VALUES[topic] for topic in SECTIONS)):
        source = f"{name} town {town} pet {pet}"
        passage = Passage("", source)
        tasks.append(Task(source, id=source, passages=(passage,), info={"source": source}))
    return _split(tasks, split, 96)


def programs(split: str) -> list[Task]:
    """Returns a split of the coding tasks. Each has one visible test and two hidden ones."""
    tasks = []
    for factor, verb, operand in product(range(2, 10), OPERATORS, range(2, 10)):
        tests = [f"assert f({x}) == {x} * {factor} {OPERATORS[verb]} {operand}" for x in (3, 5, 7)]
        text = f"times {factor} {verb} {operand}"
        tasks.append(Task(text, id=text, info={"tests": tests[:1]}, gold={"tests": tests[1:]}))
    return _split(tasks, split, 40)
