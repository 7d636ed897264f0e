"""What a role's choice of reply does to the outcome, from a table of replies by continuations."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_Z_95 = 1.96


class Estimate(NamedTuple):
    value: float
    half: float
    """Of its 95% interval over tasks."""

    @classmethod
    def of_ratio(cls, tops: Sequence[float], bottoms: Sequence[float]) -> "Estimate | None":
        """The ratio of two sums over tasks, by the delta method."""
        top, bottom = np.asarray(tops), np.asarray(bottoms)
        if len(top) < 2 or not bottom.any():
            return None
        ratio = top.sum() / bottom.sum()
        error = (top - ratio * bottom).std(ddof=1) / bottom.mean() / len(top) ** 0.5
        return cls(float(ratio), float(_Z_95 * error))

    @classmethod
    def of_mean(cls, values: Sequence[float]) -> "Estimate | None":
        return cls.of_ratio(values, np.ones(len(values)).tolist())


def variance_between(outcomes: np.ndarray) -> float:
    """Of a reply's expected outcome. Products of different continuations keep their noise out."""
    covariance, count = np.cov(outcomes, rowvar=False), outcomes.shape[1]
    return float((covariance.sum() - covariance.trace()) / count / (count - 1))


def gain_of_the_best(outcomes: np.ndarray) -> float:
    """Each continuation judges the replies that the others found best."""
    gains = []
    for index, judged in enumerate(outcomes.T):
        found = np.delete(outcomes, index, axis=1).mean(1)
        gains.append(judged[found == found.max()].mean() - judged.mean())
    return float(np.mean(gains))
