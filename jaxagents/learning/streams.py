"""Feeds packs to the devices."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax

from jaxagents.models.decoder import Params

Item = TypeVar("Item")
Result = TypeVar("Result")


class Stream:
    """Runs a program on one pack after another.

    Like the programs that it calls, it waits for no device. A `paced` stream queues only one pack
    ahead, so that a sampler on the same devices gets its turns.
    """

    def __init__(self, paced: bool = False) -> None:
        self._paced = paced

    def map(self, program: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Returns the program's result for each item, in order."""
        results: list[Result] = []
        for item in items:
            results.append(program(item))
            if self._paced:
                jax.block_until_ready(results[-2:-1])
        return results

    def sum(
        self,
        add: Callable[[Params, Item], tuple[Params, Any]],
        items: Iterable[Item],
        zeros: Callable[[], Params],
    ) -> tuple[Params, list[Any]]:
        """Returns the sum of the items' gradients, and each item's other result.

        `add` consumes the sum so far, and returns it with one item's gradient added.
        """
        total = zeros()

        def add_to_total(item: Item) -> Any:
            nonlocal total
            total, result = add(total, item)
            return result

        results = self.map(add_to_total, items)
        return total, results
