"""Reads the text of a program that XLA has compiled."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?")
_CALLED = re.compile(r"(?:calls|body|condition|to_apply|computations?)=(\{.*?\}|%[^\s,]+)")


class Array(NamedTuple):
    """Holds the type, such as `bf16`, and the shape of an array in a program."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        """Returns its size. A `pred`, whose type names no number of bits, takes a byte."""
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


class Instruction(NamedTuple):
    """Holds one line of a program."""

    name: str
    results: tuple[Array, ...]
    operation: str
    operands: tuple[str, ...]
    attributes: str

    @property
    def calls(self) -> list[str]:
        """Returns the names of the computations that it calls, such as a loop's body."""
        return re.findall(r"%([^\s,}]+)", " ".join(_CALLED.findall(self.attributes)))

    @property
    def trips(self) -> int | None:
        """Returns a loop's trip count, or None if that depends on the data."""
        match = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.attributes)
        return int(match[1]) if match else None

    @property
    def collective(self) -> str | None:
        """Returns which kind of collective it is or starts, if any."""
        operation = self.operation.removesuffix("-start")
        return operation if operation in _COLLECTIVES else None


class Program:
    """Holds a compiled program's instructions, by their computation and by their name."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        for entry, name, body in _COMPUTATION.findall(text):
            self.computations[name] = list(map(_instruction, body.splitlines()))
            if entry:
                self.entry = name
        self.named = {line.name: line for body in self.computations.values() for line in body}

    def walk(
        self, computation: str | None = None, loops: tuple[Instruction, ...] = ()
    ) -> Iterator[tuple[Instruction, tuple[Instruction, ...]]]:
        """Yields every instruction, with the loops that it stands in, outermost first."""
        for line in self.computations[computation or self.entry]:
            yield line, loops
            for called in line.calls:
                yield from self.walk(called, (*loops, line) if line.operation == "while" else loops)

    def exchanged(self, collective: Instruction) -> tuple[Array, ...]:
        """Returns the whole arrays that a collective moves: a gather's results, or operands."""
        inputs = tuple(a for name in collective.operands for a in self.named[name].results)
        return (
            collective.results[-len(inputs) :] if collective.collective == "all-gather" else inputs
        )

    def collective_bytes(self) -> Counter[str]:
        """Returns the bytes of each kind of collective. A loop of unknown length counts once."""
        total = Counter[str]()
        for line, loops in self.walk():
            if line.collective:
                times = math.prod(loop.trips or 1 for loop in loops)
                total[line.collective] += times * sum(a.bytes for a in self.exchanged(line))
        return total


def _instruction(line: str) -> Instruction:
    if not (match := _INSTRUCTION.fullmatch(line)):
        raise ValueError(f"Not an instruction: {line}")
    name, results, operation, operands, attributes = match.groups("")
    arrays = tuple(
        Array(dtype, tuple(map(int, re.findall(r"\d+", shape))))
        for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", results)
    )
    operand_names = tuple(re.findall(r"%([^\s,]+)", operands))
    return Instruction(name, arrays, operation, operand_names, attributes)
