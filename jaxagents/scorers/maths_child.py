"""Compares formulas with math-verify, in the child process that `maths.py` starts."""

import itertools
import json
import logging
import re
import signal
import sys
from typing import Any

_EXPONENT = re.compile(r"(?<=\d)[eE]([-+]?\d+)")
_SPELLINGS = {
    r"\s+(?:or|and)\s+|\\text\{\s*(?:or|and)\s*\}": ", ",
    r"\*\*": "^",
    r"\s*\bpercent\b": r"\\%",
    r"\u2212": "-",
    r"(?<![\\a-z])sqrt\(([^()]*)\)": r"\\sqrt{\1}",
    r"\u221a(\d+|\w)": r"\\sqrt{\1}",
    r"\u03c0": r"\\pi ",
}


def _readings(text: str) -> list[Any]:
    """Returns each way to parse a formula. 2e-1 may be a fifth, or twice Euler's e less one."""
    from math_verify import parse

    for spelling, latex in _SPELLINGS.items():
        text = re.sub(spelling, latex, text)
    texts = dict.fromkeys([_EXPONENT.sub(r"\\times 10^{\1}", text), text])
    # Outside a box, 2\sqrt{3} would be read as its first number.
    return [value for text in texts for value in parse(rf"\boxed{{{text}}}", parsing_timeout=None)]


def _sizes(value: Any) -> list[Any]:
    """Returns the sizes of the constants in a number, an equation's right side or a collection."""
    import sympy

    if isinstance(value, sympy.Eq):
        return _sizes(value.rhs)
    if isinstance(value, sympy.Tuple | sympy.FiniteSet | sympy.Interval):
        return sorted(size for member in value.args for size in _sizes(member))
    size = abs(value.doit().evalf(30)) if getattr(value, "is_number", False) else None
    return [size] if size is not None and size.is_Number and size.is_finite else []


def _same_sizes(value: Any, gold: Any) -> bool:
    """Tells tiny numbers apart, which are all 0 once math-verify has rounded them to six places."""
    sizes, gold_sizes = map(_sizes, (value, gold))
    pairs = zip(sizes, gold_sizes, strict=False)
    return len(sizes) != len(gold_sizes) or all(abs(a - b) <= 1e-4 * b + 1e-100 for a, b in pairs)


def _equal(prediction: str, gold: str) -> bool:
    from math_verify import verify

    has_percent = "%" in prediction + gold  # math-verify lets 9% be 9, which differ in size.
    return any(
        verify(gold_value, value, timeout_seconds=None)
        and (has_percent or _same_sizes(value, gold_value))
        for gold_value, value in itertools.product(_readings(gold), _readings(prediction))
    )


def main() -> None:
    """Answers each line of stdin, a JSON list of a formula, the gold and a deadline in seconds."""
    logging.disable(logging.WARNING)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The default action ends the process at once, wherever it is stuck.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    _equal("x + 1/2", "\\frac{1}{2} + x")  # This imports and warms up, outside any deadline.
    print("ready", flush=True)
    for line in sys.stdin:
        prediction, gold, deadline = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, deadline)
        verdict = _equal(prediction, gold)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(verdict, flush=True)


if __name__ == "__main__":
    main()
