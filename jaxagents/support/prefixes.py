"""Finds what sequences share at their start, so that it can be stored or sent once."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import TypeVar

S = TypeVar("S", str, tuple[int, ...])


def shared_length(first: S, second: S) -> int:
    """Returns the length of the longest common prefix of two texts, or of two tuples of ids."""
    if second[: len(first)] == first:
        return len(first)
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


def shared_prefixes(sequences: Sequence[S]) -> Iterator[tuple[int, int | None, int]]:
    """Yields `(index, base, length)`: sequence `index` starts with `length` items of `base`.

    `base` is the index of a sequence that was yielded earlier, or None if `length` is 0. It is the
    previous one in sorted order, since no earlier one shares more. So the parts that are not shared
    add up to the size of the sequences' trie.
    """
    base = None
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        length = 0 if base is None else shared_length(sequences[base], sequences[index])
        yield index, base if length else None, length
        base = index
