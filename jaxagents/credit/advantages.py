"""Turns the rewards of one group into advantages."""

from collections.abc import Sequence

import numpy as np

from jaxagents.types.errors import unknown


def advantages(rewards: Sequence[float], estimator: str = "zscore") -> list[float]:
    """Returns how much better than its group each reward is.

    It is exactly zero for a group of one, or of equal rewards. The estimators are:

    zscore: `(R - mean) / (sample std + 1e-6)` (GRPO, Shao et al. 2024).
    mean: `R - mean` (Dr. GRPO, Liu et al. 2025).
    leave_one_out: `R - mean of the others` (RLOO, Ahmadian et al. 2024).
    """
    values = np.asarray(rewards, np.float64)
    # Means of equal rewards over different counts may differ in their last bits.
    if len(values) < 2 or np.ptp(values) <= 1e-12 * np.abs(values).max():
        return [0.0] * len(values)
    scales = {
        "zscore": 1 / (values.std(ddof=1) + 1e-6),
        "mean": 1.0,
        "leave_one_out": len(values) / (len(values) - 1),
    }
    if estimator not in scales:
        raise unknown("estimator", estimator, scales)
    return ((values - values.mean()) * scales[estimator]).tolist()
