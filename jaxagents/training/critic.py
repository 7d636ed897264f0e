"""What a critic needs that a policy does not: a start and a rate that follow its returns."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxagents.credit.rules import decided
from jaxagents.credit.table import Target
from jaxagents.learning.optimizer import TrainState
from jaxagents.models.decoder import Params
from jaxagents.training.sharing import Share

_HEAD_STEP = 0.3
"""The most that one update of the head moves a value, in units of the critic's error."""


class Fit(NamedTuple):
    """Of the critic to a batch that it has not trained on, over all hosts."""

    mean: float = 0.0
    variance: float = 0.0
    """These two are of the returns."""
    squared_error: float = 0.0

    @classmethod
    def of(
        cls, values: Mapping[Hashable, np.ndarray], targets: Mapping[Hashable, Target], share: Share
    ) -> "Fit":
        pairs = [
            np.stack(np.broadcast_arrays(target.returns, values[key]))[:, decided(target.call)]
            for key, target in targets.items()
        ]
        own = []
        if pairs:
            returns, given = np.concatenate(pairs, axis=1)
            own = [len(returns), returns.mean(), returns.var(), np.mean((returns - given) ** 2)]
        if not (parts := list(filter(None, share(own)))):
            return cls()
        counts, means, variances, errors = np.array(parts).T
        weights = counts / counts.sum()
        mean = float(weights @ means)
        return cls(
            mean, float(weights @ (variances + (means - mean) ** 2)), float(weights @ errors)
        )

    @property
    def explained(self) -> float | None:
        return 1 - self.squared_error / self.variance if self.variance else None


def started(state: TrainState, fit: Fit) -> tuple[TrainState, Fit]:
    """At a policy's rate, a head would take thousands of steps just to reach the mean."""
    head = state.params["value"]
    params = state.params | {"value": head + fit.mean * (np.arange(len(head)) == len(head) - 1)}
    return state._replace(params=params), fit._replace(squared_error=fit.variance)


def rates(params: Params, final_norm: jnp.ndarray, rate: float, fit: Fit) -> dict[str, float]:
    """Adam's steps ignore the size of the returns, so the head's rate has to carry it."""
    reach = max(float(jnp.abs(final_norm).sum()), len(final_norm))
    return dict.fromkeys(params, rate) | {"value": _HEAD_STEP * fit.squared_error**0.5 / reach}
