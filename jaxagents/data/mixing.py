"""Decides which tasks each training step gets."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from jaxagents.types.errors import UserError
from jaxagents.types.tree import Task


class TaskStream:
    """Mixes task sets without end, and finds any step's batch without the earlier ones.

    Each set is gone through whole, in a new order each epoch. The sets take turns in proportion
    to `weights`, or to their sizes if there are none, so every batch has nearly the exact mix.
    """

    def __init__(
        self, sets: Sequence[Sequence[Task]], weights: Sequence[float] | None, seed: int
    ) -> None:
        if not sets or not all(len(tasks) for tasks in sets):
            raise UserError("Training needs at least one set of tasks, and none may be empty.")
        exact = _exact([len(tasks) for tasks in sets] if weights is None else weights, len(sets))
        # This is each set's share of the turns that the sets before it leave.
        self._shares = [weight and weight / sum(exact[i:]) for i, weight in enumerate(exact)]
        self._sets = sets
        self._seed = seed
        # This holds each set's latest epoch, and its order in that epoch.
        self._orders: dict[int, tuple[int, np.ndarray]] = {}

    def batch(self, step: int, size: int) -> list[Task]:
        """Returns the `size` tasks of a step, which is counted from 0."""
        if step < 0 or size < 1:
            raise ValueError(f"No batch has step {step} and size {size}.")
        return [self._task(turn) for turn in range(step * size, (step + 1) * size)]

    def _task(self, turn: int) -> Task:
        """Returns the task of a turn. Each set takes its share, and passes the other turns on."""
        for index, share in enumerate(self._shares):
            before, after = (math.floor(t * share + Fraction(1, 2)) for t in (turn, turn + 1))
            if after > before:
                return self._drawn(index, before)
            turn -= before
        raise AssertionError("The last set with any weight takes every turn that is left.")

    def _drawn(self, index: int, count: int) -> Task:
        """Returns the task that set `index` gives after it has given `count`."""
        tasks = self._sets[index]
        epoch, offset = divmod(count, len(tasks))
        if index not in self._orders or self._orders[index][0] != epoch:
            generator = np.random.default_rng([self._seed % 2**64, index, epoch])
            self._orders[index] = epoch, generator.permutation(len(tasks))
        return tasks[int(self._orders[index][1][offset])]


class Curriculum(TaskStream):
    """Mixes task sets by weights that are a function of the step, which it counts from 1.

    The part of a turn that rounding leaves a set is owed to it in the next step.
    """

    def __init__(
        self, sets: Sequence[Sequence[Task]], weights: Callable[[int], Sequence[float]], seed: int
    ) -> None:
        super().__init__(sets, None, seed)
        self._weights = weights
        self._owed = np.zeros(len(sets))
        self._counts = [0] * len(sets)
        self._steps: list[list[tuple[int, int]]] = []
        self._shares_at(1)  # This refuses bad weights before training starts.

    def batch(self, step: int, size: int) -> list[Task]:
        """Returns the tasks of a step, counted from 0. It first works out all earlier steps."""
        while len(self._steps) <= step:
            shares = self._shares_at(len(self._steps) + 1)
            turns = []
            for _ in range(size):
                self._owed += shares
                index = int(np.where(shares > 0, self._owed, -np.inf).argmax())
                turns.append((index, self._counts[index]))
                self._owed[index] -= 1
                self._counts[index] += 1
            self._steps.append(turns)
        return [self._drawn(*turn) for turn in self._steps[step]]

    def _shares_at(self, step: int) -> np.ndarray:
        weights = np.array(_exact(self._weights(step), len(self._sets)), float)
        return weights / weights.sum()


def _exact(weights: Sequence[float], count: int) -> list[Fraction]:
    """Checks that there are `count` usable weights, and returns them as exact fractions."""
    if np.ndim(weights) != 1 or len(weights) != count:
        raise UserError(f"There are {np.size(weights)} weights for {count} training sets.")
    if not all(math.isfinite(weight) and weight >= 0 for weight in weights) or not any(weights):
        raise UserError(f"Weights must be finite, not negative and not all 0: {list(weights)}.")
    return [Fraction(str(float(weight))) for weight in weights]
