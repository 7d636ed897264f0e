"""Runs two packs at once on a CPU.

Attention is a loop of small products that keeps only one core busy, so a second pack fills the
gaps. JAX runs the programs of one thread in order, and those of different threads side by side.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from jax.sharding import Mesh

Item = TypeVar("Item")
Result = TypeVar("Result")

_SECOND = ThreadPoolExecutor(1, "jaxagents-stream")


def stream_count(mesh: Mesh) -> int:
    """One pack fills an accelerator, and collectives must start in one order on every device."""
    return 2 if mesh.size == 1 and mesh.devices.item().platform == "cpu" else 1


def in_streams(
    program: Callable[[int, Item], Result], items: Iterable[Item], count: int
) -> list[Result]:
    """Calls `program(stream, item)` for each item in turn. Like it, this waits for no device."""
    return [
        _SECOND.submit(program, 1, item).result() if index % count else program(0, item)
        for index, item in enumerate(items)
    ]
