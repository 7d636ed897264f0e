"""Estimates an arm's signal and alignment from the gradients of independent batches.

Write A for the arm's mean gradient and R for the reference's. One batch's gradient is mostly
noise, so the mean of a few has a length and a direction even if A is zero. Every estimate here
therefore multiplies only different batches, whose noise is independent and so averages to zero.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_CLEAR = 3.0
"""A squared length is told from zero if it is this many standard errors above it."""
_SE_OF_ANY_COSINE = 3**-0.5
"""This is the deviation of a number of which nothing is known but that it is from -1 to 1."""


class Gradients(NamedTuple):
    """Holds what is kept of several independent batches.

    Attributes:
        sketches: [batches, numbers] The sketch of each batch's gradient.
        squared_norms: [batches] The squared norm of each whole gradient.
        tokens: [batches] The prompt and reply tokens that each batch took to sample.
    """

    sketches: np.ndarray
    squared_norms: np.ndarray
    tokens: np.ndarray


class _Moments(NamedTuple):
    """Holds unbiased estimates of |A|², |R|², A·R and (A·R)², and one batch's mean cost."""

    arm: float
    reference: float
    product: float
    squared_product: float
    squared_norm: float
    tokens: float


def signal_and_alignment(arm: Gradients, reference: Gradients) -> dict[str, float | bool]:
    """Returns `signal` and `alignment`, their standard errors, and which gradients are clear.

    `alignment` is the cosine of A and R. `signal` is the squared projection of A on R's direction,
    with its sign, over one batch's mean squared norm, for each thousand tokens.

    A gradient is clear if its length can be told from zero. Dividing by a length that cannot would
    turn noise into any number, so the least clear length is used instead. The alignment is then
    also shrunk towards 0, and its error grows to that of a cosine of which nothing is known.
    """
    whole, standard_error = _jackknife(arm, reference)
    tiny = float(np.finfo(np.float32).tiny)
    arm_floor = max(_CLEAR * standard_error(lambda m: m.arm), tiny)
    reference_floor = max(_CLEAR * standard_error(lambda m: m.reference), tiny)

    def cosine(m: _Moments) -> float:
        return m.product / (max(m.arm, arm_floor) * max(m.reference, reference_floor)) ** 0.5

    def unsigned_signal(m: _Moments) -> float:
        projection = m.squared_product / max(m.reference, reference_floor)
        return projection / max(m.squared_norm, tiny) * 1000 / m.tokens

    clarity = np.clip([whole.arm / arm_floor, whole.reference / reference_floor], 0, 1)
    doubt = 1 - clarity.prod()
    return {
        "signal": float(np.sign(whole.product) * max(unsigned_signal(whole), 0)) + 0.0,
        "signal_se": standard_error(unsigned_signal),
        "alignment": float(np.clip(cosine(whole) * (1 - doubt) ** 0.5, -1, 1)) + 0.0,
        "alignment_se": max(standard_error(cosine), float(doubt * _SE_OF_ANY_COSINE)),
        "arm_is_clear": bool(clarity[0] == 1),
        "reference_is_clear": bool(clarity[1] == 1),
    }


def pace(signal: float, signal_se: float, tokens_an_update: float) -> dict[str, float]:
    """Returns `pace` and its standard error: the progress for a thousand tokens at a fixed rate.

    Adam's step has about one length however noisy the gradient is. An update therefore gains in
    proportion to the root of its useful share, which is its signal times its thousands of tokens.
    """
    thousands = tokens_an_update / 1000
    # The root is steep near zero, so there the slope is taken one error away.
    slope = 0.5 / (max(abs(signal), signal_se) * thousands) ** 0.5 if signal_se else 0.0
    return {
        "pace": math.copysign(abs(signal / thousands) ** 0.5, signal),
        "pace_se": slope * signal_se,
    }


def _jackknife(
    arm: Gradients, reference: Gradients
) -> tuple[_Moments, Callable[[Callable[[_Moments], float]], float]]:
    """Returns the moments, and a function that gives the standard error of any formula of them.

    The error comes from leaving out one batch at a time, of the arm and then of the reference.
    """
    ours, theirs = arm.sketches.astype(np.float64), reference.sketches.astype(np.float64)
    within_arm, within_reference, between = ours @ ours.T, theirs @ theirs.T, ours @ theirs.T

    def moments(rows: np.ndarray, columns: np.ndarray) -> _Moments:
        products = between[np.ix_(rows, columns)]
        return _Moments(
            _mean_off_the_diagonal(within_arm[np.ix_(rows, rows)]),
            _mean_off_the_diagonal(within_reference[np.ix_(columns, columns)]),
            products.mean(),
            _square_of_the_mean(products),
            arm.squared_norms[rows].mean(),
            arm.tokens[rows].mean(),
        )

    rows, columns = np.arange(len(ours)), np.arange(len(theirs))
    left_out = (
        [moments(np.delete(rows, row), columns) for row in rows],
        [moments(rows, np.delete(columns, column)) for column in columns],
    )

    def standard_error(formula: Callable[[_Moments], float]) -> float:
        variances = ((len(side) - 1) * np.var(list(map(formula, side))) for side in left_out)
        return float(sum(variances) ** 0.5)

    return moments(rows, columns), standard_error


def _mean_off_the_diagonal(products: np.ndarray) -> float:
    count = len(products)
    return (products.sum() - products.trace()) / count / (count - 1)


def _square_of_the_mean(products: np.ndarray) -> float:
    """Returns the mean product of two entries that share neither a row nor a column."""
    rows, columns = products.shape
    sharing = (products.sum(0) ** 2).sum() + (products.sum(1) ** 2).sum() - (products**2).sum()
    return (products.sum() ** 2 - sharing) / (rows * (rows - 1) * columns * (columns - 1))
