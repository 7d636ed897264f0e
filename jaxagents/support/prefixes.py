"""Finds what sequences share at their start, so that it can be stored or sent once."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import TypeVar

S = TypeVar("S", str, tuple[int, ...])


def shared_length(one: S, other: S) -> int:
    if other[: len(one)] == one:
        return len(one)
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])


def shared_prefixes(sequences: Sequence[S]) -> Iterator[tuple[int, int | None, int]]:
    """Each sequence's index, that of its base, and the length that they share. Bases come first.

    In sorted order none shares more with an earlier one than with the last, so what is left of
    them adds up to the size of their trie.
    """
    base = None
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        length = 0 if base is None else shared_length(sequences[base], sequences[index])
        yield index, base if length else None, length
        base = index
