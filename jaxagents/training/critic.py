"""What a critic needs that a policy does not: a start and a rate that follow its returns."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxagents.credit.rules import loss_positions
from jaxagents.credit.table import Target
from jaxagents.distributed.exchange import AllGather
from jaxagents.learning.optimizer import TrainState
from jaxagents.models.decoder import Params

_HEAD_STEP = 0.3
"""This is the most that one update of the head moves a value, in units of its error."""


class Fit(NamedTuple):
    """Says how well the critic fits a batch that it has not trained on, over all hosts.

    `mean` and `variance` are those of the returns that it should have predicted.
    """

    mean: float = 0.0
    variance: float = 0.0
    squared_error: float = 0.0

    @classmethod
    def of(
        cls,
        values: Mapping[Hashable, np.ndarray],
        targets: Mapping[Hashable, Target],
        all_gather: AllGather,
    ) -> "Fit":
        """Measures the fit of the critic's `values` to its `targets`."""
        pairs = [
            np.stack(np.broadcast_arrays(target.returns, values[key]))[
                :, loss_positions(target.call)
            ]
            for key, target in targets.items()
        ]
        moments = []
        if pairs:
            returns, predicted = np.concatenate(pairs, axis=1)
            squared_error = np.mean((returns - predicted) ** 2)
            moments = [len(returns), returns.mean(), returns.var(), squared_error]
        if not (parts := list(filter(None, all_gather(moments)))):
            return cls()
        counts, means, variances, errors = np.array(parts).T
        weights = counts / counts.sum()
        mean = float(weights @ means)
        variance = float(weights @ (variances + (means - mean) ** 2))
        return cls(mean, variance, float(weights @ errors))

    @property
    def explained(self) -> float | None:
        """Returns the share of the returns' variance that the critic explains."""
        return 1 - self.squared_error / self.variance if self.variance else None


def centred(state: TrainState, fit: Fit) -> tuple[TrainState, Fit]:
    """Returns a new critic whose head's bias is the mean return, and its fit after that.

    At a policy's rate, a head would take thousands of steps just to reach the mean.
    """
    head = state.params["value"]
    params = state.params | {"value": head + fit.mean * (np.arange(len(head)) == len(head) - 1)}
    return state._replace(params=params), fit._replace(squared_error=fit.variance)


def peak_rates(params: Params, final_norm: jnp.ndarray, rate: float, fit: Fit) -> dict[str, float]:
    """Returns the peak learning rate of each part of the critic.

    Adam's steps ignore the size of the returns, so the head's rate has to carry it.
    """
    reach = max(float(jnp.abs(final_norm).sum()), len(final_norm))
    return dict.fromkeys(params, rate) | {"value": _HEAD_STEP * fit.squared_error**0.5 / reach}
