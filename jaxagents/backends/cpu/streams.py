"""Runs two packs at once on a CPU.

Attention is a loop of small products that keeps only one core busy, so a second pack fills the
gaps. JAX runs the programs of one thread in order, and those of different threads side by side.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import optax

from jaxagents.learning.streams import Item, Result, Stream
from jaxagents.models.decoder import Params

_SECOND = ThreadPoolExecutor(1, "jaxagents-stream")


class TwoStreams(Stream):
    """Packs alternate in a fixed order, so a run still repeats exactly."""

    def __init__(self) -> None:
        super().__init__()
        self._emptied: Params | None = None
        """The second gradient, zeroed for the next update, since new pages are slow to get."""

    def map(self, program: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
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
        sums: list[Any] = [None, self._emptied]
        self._emptied = None  # An interrupted sum must not be kept.

        def add_to_own(numbered: tuple[int, Item]) -> Any:
            stream = numbered[0] % 2
            sums[stream], result = add(sums[stream] or zeros(), numbered[1])
            return result

        results = self.map(add_to_own, enumerate(items))
        total, self._emptied = _pour(*sums) if len(results) > 1 else sums
        return total, results


@partial(jax.jit, donate_argnums=0)
def _add(total: Params, more: Params) -> Params:
    return optax.tree.add(total, more)


@partial(jax.jit, donate_argnums=0, keep_unused=True)
def _clear(grads: Params) -> Params:
    return optax.tree.zeros_like(grads)


def _pour(total: Params, more: Params) -> tuple[Params, Params]:
    layout = jax.tree.map(lambda leaf: leaf.sharding, total)
    # With the shardings that they came with, the next program is not compiled again.
    return jax.device_put((_add(total, more), _clear(more)), (layout, layout))
