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
    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


class Instruction(NamedTuple):
    name: str
    results: tuple[Array, ...]
    operation: str
    operands: tuple[str, ...]
    attributes: str

    @property
    def calls(self) -> list[str]:
        return re.findall(r"%([^\s,}]+)", " ".join(_CALLED.findall(self.attributes)))

    @property
    def trips(self) -> int | None:
        """A loop's trip count, unless that depends on the data."""
        found = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.attributes)
        return int(found[1]) if found else None

    @property
    def collective(self) -> str | None:
        operation = self.operation.removesuffix("-start")
        return operation if operation in _COLLECTIVES else None


class Program:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        for entry, name, body in _COMPUTATION.findall(text):
            self.computations[name] = list(map(_instruction, body.splitlines()))
            if entry:
                self.entry = name
        self.named = {one.name: one for some in self.computations.values() for one in some}

    def walk(
        self, computation: str | None = None, loops: tuple[Instruction, ...] = ()
    ) -> Iterator[tuple[Instruction, tuple[Instruction, ...]]]:
        """Every instruction, with the loops that it stands in, outermost first."""
        for one in self.computations[computation or self.entry]:
            yield one, loops
            for called in one.calls:
                yield from self.walk(called, (*loops, one) if one.operation == "while" else loops)

    def exchanged(self, collective: Instruction) -> tuple[Array, ...]:
        """The whole arrays: a gather's results, and the operands of any other."""
        given = tuple(a for name in collective.operands for a in self.named[name].results)
        return collective.results[-len(given) :] if collective.collective == "all-gather" else given

    def collective_bytes(self) -> Counter[str]:
        """By kind. A loop whose length depends on the data counts once."""
        total = Counter[str]()
        for one, loops in self.walk():
            if one.collective:
                times = math.prod(loop.trips or 1 for loop in loops)
                total[one.collective] += times * sum(a.bytes for a in self.exchanged(one))
        return total


def _instruction(line: str) -> Instruction:
    found = _INSTRUCTION.fullmatch(line)
    if not found:
        raise ValueError(f"Not an instruction: {line}")
    name, results, operation, operands, attributes = found.groups("")
    arrays = tuple(
        Array(dtype, tuple(map(int, re.findall(r"\d+", shape))))
        for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", results)
    )
    return Instruction(
        name, arrays, operation, tuple(re.findall(r"%([^\s,]+)", operands)), attributes
    )
