"""Gives the interval of a mean over seeds."""

from collections.abc import Sequence
from statistics import fmean, stdev

from scipy.special import stdtrit


def interval(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    """Returns the mean, and with two values or more half the width of Student's 95% interval."""
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return (known[0] if known else None), None
    return fmean(known), float(stdtrit(len(known) - 1, 0.975)) * stdev(known) / len(known) ** 0.5
