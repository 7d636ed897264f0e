"""Array shapes come from a few sizes, so that few programs are compiled."""

from collections.abc import Sequence

import numpy as np


def fitting(size: int, buckets: Sequence[int]) -> int:
    """The smallest bucket that holds `size`."""
    return min(bucket for bucket in buckets if bucket >= size)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_sets(sets: Sequence[Sequence[int]], rows: int) -> np.ndarray:
    """Sets of token ids as the rows of an array of width 16, 256, ..., padded with -1."""
    width, largest = 16, max(map(len, sets), default=0)
    while width < largest:
        width *= 16
    padded = np.full((rows, width), -1, np.int32)
    for row, ids in enumerate(sets):
        if ids:
            padded[row, : len(ids)] = ids
    return padded
