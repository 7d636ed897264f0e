"""Pads arrays to one of a few sizes, called buckets, so that few programs are compiled."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def fitting(size: int, buckets: Sequence[int]) -> int:
    """Returns the smallest bucket that holds `size`."""
    return min(bucket for bucket in buckets if bucket >= size)


def length_buckets(longest: int) -> list[int]:
    """Returns 512, 1024, ... and last `longest`, for shapes that follow the calls' lengths."""
    return [*(2**n for n in range(9, (longest - 1).bit_length())), longest]


def ceil_div(size: Any, divisor: int) -> Any:
    """Divides an integer, or an array of them, and rounds up."""
    return -(-size // divisor)


def round_up(size: int, multiple: int) -> int:
    """Returns the first multiple of `multiple` that is at least `size`."""
    return ceil_div(size, multiple) * multiple


def set_width(size: int) -> int:
    """Returns the bucket for a set of `size` token ids or options.

    The buckets are 32, 512, 8192 and so on: so far apart that a run seldom needs a second.
    """
    width = 32
    while width < size:
        width *= 16
    return width


def stack_masks(masks: Sequence[bytes | None], rows: int, size: int) -> np.ndarray:
    """Returns bit masks of tokens as an array [rows, size]. A row with none allows every token."""
    stacked = np.full((rows, size), 255, np.uint8)
    for row, mask in enumerate(masks):
        if mask:
            stacked[row] = np.frombuffer(mask, np.uint8)
    return stacked


def pad_sets(sets: Sequence[Sequence[int]], rows: int, widest: int = 0) -> np.ndarray:
    """Returns sets of token ids as [rows, width], padded with -1. The width holds `widest` too."""
    width = set_width(max(widest, max(map(len, sets), default=0)))
    padded = np.full((rows, width), -1, np.int32)
    for row, ids in enumerate(sets):
        if ids:
            padded[row, : len(ids)] = ids
    return padded
