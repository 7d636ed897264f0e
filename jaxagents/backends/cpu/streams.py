"""Runs two packs at once on a CPU.

Attention is a loop of small products that keeps only one core busy, so a second pack fills the
gaps. JAX runs the programs of one thread in order, and those of different threads side by side.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import optax

from jaxagents.learning.streams import Item, Result, Stream
from jaxagents.models.decoder import Params

_SECOND = ThreadPoolExecutor(1, "jaxagents-stream")
_add = jax.jit(optax.tree.add, donate_argnums=0)
_clear = jax.jit(optax.tree.zeros_like, donate_argnums=0, keep_unused=True)


class TwoStreams(Stream):
    """Runs every other pack on a second thread. The order is fixed, so a run repeats exactly."""

    def __init__(self) -> None:
        super().__init__()
        self._emptied: Params | None = None
        """The second gradient, zeroed for the next update, since new pages are slow to get."""

    def map(self, program: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Returns the program's result for each item, in order."""
        return [
            _SECOND.submit(program, item).result() if index % 2 else program(item)
            for index, item in enumerate(items)
        ]

    def sum(
        self,
        add: Callable[[Params, Item], tuple[Params, Any]],
        items: Iterable[Item],
        zeros: Callable[[], Params],
    ) -> tuple[Params, list[Any]]:
        """Adds each item's gradient to its thread's sum. Returns the total and `add`'s results."""
        sums: list[Any] = [None, self._emptied]
        self._emptied = None  # An interrupted sum must not be kept.

        def add_in_stream(numbered: tuple[int, Item]) -> Any:
            stream = numbered[0] % 2
            sums[stream], result = add(sums[stream] or zeros(), numbered[1])
            return result

        results = self.map(add_in_stream, enumerate(items))
        total, self._emptied = _pour(*sums) if len(results) > 1 else sums
        return total or zeros(), results


def _pour(total: Params, more: Params) -> tuple[Params, Params]:
    """Returns the sum of both in the buffers of `total`, and zeros in those of `more`."""
    layout = jax.tree.map(lambda leaf: leaf.sharding, total)
    # With the shardings that they came with, the next program is not compiled again.
    return jax.device_put((_add(total, more), _clear(more)), (layout, layout))
