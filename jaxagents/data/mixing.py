"""Which tasks each training step gets."""

import hashlib
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from jaxagents.types.errors import UserError
from jaxagents.types.tree import Task


class TaskStream:
    """An endless mix of task sets, in which any step's batch is found without the earlier ones.

    Each set is gone through whole, in a new order each epoch. The sets take turns in proportion
    to `weights`, or to their sizes if there are none, so every batch has nearly the exact mix.
    """

    def __init__(
        self, sets: Sequence[Sequence[Task]], weights: Sequence[float] | None, seed: int
    ) -> None:
        if not sets or not all(len(tasks) for tasks in sets):
            raise UserError("Training needs at least one set of tasks, and none may be empty.")
        exact = _exact([len(tasks) for tasks in sets] if weights is None else weights, len(sets))
        # Each set's share of the turns that the sets before it leave.
        self._shares = [weight and weight / sum(exact[i:]) for i, weight in enumerate(exact)]
        self._sets, self._seed = sets, seed
        self._orders: dict[int, tuple[int, np.ndarray]] = {}

    def batch(self, step: int, size: int) -> list[Task]:
        """The tasks of a step, counted from 0."""
        if step < 0 or size < 1:
            raise ValueError(f"No batch has step {step} and size {size}.")
        return [self._task(turn) for turn in range(step * size, (step + 1) * size)]

    def _task(self, turn: int) -> Task:
        for index, share in enumerate(self._shares):
            before, after = (math.floor(t * share + Fraction(1, 2)) for t in (turn, turn + 1))
            if after > before:
                return self._drawn(index, before)
            turn -= before
        raise AssertionError("The last set with any weight takes every turn that is left.")

    def _drawn(self, index: int, count: int) -> Task:
        epoch, offset = divmod(count, len(self._sets[index]))
        return self._sets[index][int(self._order(index, epoch)[offset])]

    def _order(self, index: int, epoch: int) -> np.ndarray:
        kept = self._orders.get(index)
        if kept is None or kept[0] != epoch:
            generator = np.random.default_rng([self._seed % 2**64, index, epoch])
            kept = self._orders[index] = epoch, generator.permutation(len(self._sets[index]))
        return kept[1]


class Curriculum(TaskStream):
    """Its weights are a function of the step, counted from 1. What rounding leaves carries on."""

    def __init__(
        self, sets: Sequence[Sequence[Task]], weights: Callable[[int], Sequence[float]], seed: int
    ) -> None:
        super().__init__(sets, None, seed)
        self._weights, self._owed = weights, np.zeros(len(sets))
        self._counts = [0] * len(sets)
        self._steps: list[list[tuple[int, int]]] = []
        self._shares_at(1)

    def batch(self, step: int, size: int) -> list[Task]:
        while len(self._steps) <= step:
            shares, turns = self._shares_at(len(self._steps) + 1), []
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
    if np.ndim(weights) != 1 or len(weights) != count:
        raise UserError(f"There are {np.size(weights)} weights for {count} training sets.")
    if not all(math.isfinite(weight) and weight >= 0 for weight in weights) or not any(weights):
        raise UserError(f"Weights must be finite, not negative and not all 0: {list(weights)}.")
    return [Fraction(str(float(weight))) for weight in weights]


def question_key(task: Task) -> str:
    """The same for questions that differ only in case, spacing and stops."""
    text = unicodedata.normalize("NFC", task.question).casefold()
    # Other signs stay, since "2+3" and "2-3" are different questions.
    words = re.findall(r"\w+(?:\.\d+)?|[^\w\s.,?!'\"\u2018-\u201d]", text)
    return hashlib.sha256(ascii(words).encode()).hexdigest()[:16]
