"""How packs are fed to the devices."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from jaxagents.models.decoder import Params

Item = TypeVar("Item")
Result = TypeVar("Result")


class Stream:
    """One pack after another. Like the programs that it calls, it waits for no device."""

    def map(self, program: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return [program(item) for item in items]

    def sum(
        self,
        add: Callable[[Params, Item], tuple[Params, Any]],
        items: Iterable[Item],
        zeros: Callable[[], Params],
    ) -> tuple[Params, list[Any]]:
        """`add` consumes a gradient, and returns it with an item's added, and a result."""
        total, results = zeros(), []
        for item in items:
            total, result = add(total, item)
            results.append(result)
        return total, results
