"""Word problems of one step, whose numbers are too large for a small model to work out unaided.

They are in plain English, for a real model with a calculator. No two splits share a problem.
"""

import numpy as np

from jaxagents.types.tree import Task

_PROBLEMS = (
    ("What is {} plus {}?", "+"),
    ("What is {} minus {}?", "-"),
    ("What is {} times {}?", "*"),
    ("A town has {} people, and {} more move in. How many people has it now?", "+"),
    ("A library had {} books, and sold {} of them. How many books are left?", "-"),
    ("A ship carries {} crates of {} nails each. How many nails is that?", "*"),
)
_SPLITS = {"train": slice(0, 600), "tune": slice(600, 700), "test": slice(700, 800)}


def tasks(split: str) -> list[Task]:
    """Returns a split's problems. Each has a number of four digits, and then one of three."""
    draws = np.random.default_rng(0).choice(9000 * 900, size=800, replace=False).tolist()
    problems = []
    for number, draw in list(enumerate(draws))[_SPLITS[split]]:
        first, second = 1000 + draw // 900, 100 + draw % 900
        wording, sign = _PROBLEMS[number % len(_PROBLEMS)]
        answer = {"+": first + second, "-": first - second, "*": first * second}[sign]
        gold = {"tools": ["python"], "expression": f"{first} {sign} {second}"}
        problems.append(Task(wording.format(first, second), (str(answer),), str(number), gold=gold))
    return problems
