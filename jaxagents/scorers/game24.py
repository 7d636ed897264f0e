"""Scores the Game of 24. An expression is parsed and worked out in fractions, and never run."""

import ast
import operator
import re
from collections.abc import Sequence
from fractions import Fraction

from jaxagents.scorers.final_answer import last_boxes
from jaxagents.support.garbage import safe_parsing

_MAX_CHARS = 200
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_SPELLINGS = {
    r"\\times|\\cdot|[\u00d7\u00b7]|(?<=[\d) ])[xX](?=[\d( ])": "*",
    r"\\div|\u00f7": "/",
    r"[\u2212\u2013]": "-",
    r"\\left|\\right|\\[()\[\],]": " ",
    r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}": r"((\1)/(\2))",
    r"\[": "(",
    r"\]": ")",
}


def makes_24(reply: str, numbers: Sequence[int]) -> bool:
    """Returns whether the reply's boxed or last expression uses each number once and equals 24."""
    boxed = ", ".join(last_boxes(reply)[0])
    expression = _last_expression(boxed) or _last_expression(reply)
    if not 0 < len(expression) <= _MAX_CHARS:
        return False
    used: list[int] = []
    try:
        with safe_parsing():
            tree = ast.parse(expression.lstrip(". "), mode="eval")
        value = _value(tree.body, used)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return False
    return value == 24 and sorted(used) == sorted(numbers)


def _last_expression(reply: str) -> str:
    """Returns the last run of arithmetic in a text, spelled as Python, or an empty text."""
    for spelling, plain in _SPELLINGS.items():
        reply = re.sub(spelling, plain, reply)
    # Stars at either end are Markdown's bold, and a last dot ends the sentence.
    runs = (run.strip(" *").rstrip(" *.") for run in re.findall(r"[\d.+*/() ^%-]+", reply))
    expressions = [run for run in runs if re.search(r"[\d)] *[-+*/^%]", run[:_MAX_CHARS])]
    return "".join(expressions[-1:])


def _value(node: ast.expr, used: list[int]) -> Fraction:
    """Works out an expression, and adds each number in it to `used`."""
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        used.append(node.value)
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_value(node.left, used), _value(node.right, used))
    raise ValueError("only whole numbers, + - * / and brackets are allowed")
