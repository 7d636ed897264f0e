"""Estimates what a role's choice of reply does to the outcome.

Each estimate starts from a table of outcomes, [replies, continuations]: several replies at one
call, and for each of them several ways in which the episode went on.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_Z_95 = 1.96


class Estimate(NamedTuple):
    """Holds a value, and half the width of its 95% interval over tasks."""

    value: float
    half: float

    @classmethod
    def of_ratio(cls, tops: Sequence[float], bottoms: Sequence[float]) -> "Estimate | None":
        """Estimates the ratio of two sums over tasks, by the delta method."""
        top, bottom = np.asarray(tops), np.asarray(bottoms)
        if len(top) < 2 or not bottom.any():
            return None
        ratio = top.sum() / bottom.sum()
        error = (top - ratio * bottom).std(ddof=1) / bottom.mean() / len(top) ** 0.5
        return cls(float(ratio), float(_Z_95 * error))

    @classmethod
    def of_mean(cls, values: Sequence[float]) -> "Estimate | None":
        """Estimates a mean over tasks."""
        return cls.of_ratio(values, np.ones(len(values)).tolist())


def variance_between(outcomes: np.ndarray) -> float:
    """Returns the variance of a reply's expected outcome.

    It multiplies only different continuations, which keeps their noise out.
    """
    covariance, count = np.cov(outcomes, rowvar=False), outcomes.shape[1]
    return float((covariance.sum() - covariance.trace()) / count / (count - 1))


def gain_of_the_best(outcomes: np.ndarray) -> float:
    """Returns how much the best reply gains over the mean one.

    Each continuation judges the replies that the others found best, so luck is not counted.
    """
    gains = []
    for index, judged in enumerate(outcomes.T):
        by_others = np.delete(outcomes, index, axis=1).mean(1)
        gains.append(judged[by_others == by_others.max()].mean() - judged.mean())
    return float(np.mean(gains))
