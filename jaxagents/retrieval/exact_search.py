"""Finds the exact nearest vectors by inner product, on this host's devices."""

import functools
import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

# One shape for every batch: it compiles once, and a query scores the same in any company.
_QUERY_BLOCK = 32
# The fewest hits that a device returns, so that the usual values of k share one program.
_LEAST_HITS = 16
SHARE_OF_MEMORY = 0.25
"""The most of the devices' memory that vectors may take. The rest is left to the policy."""


def accelerator_bytes() -> int | None:
    """Returns the memory that JAX may use on one of this host's devices, or None on a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def fits_on_devices(count: int, width: int, memory: int | None = None) -> bool:
    """Returns whether float32 vectors [count, width] fit in their share of `memory`.

    `memory` is the bytes of all a host's devices. It defaults to this host's, or a CPU's RAM.
    """
    memory = memory or (accelerator_bytes() or 0) * jax.local_device_count()
    memory = memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return 4 * count * width <= SHARE_OF_MEMORY * memory


def bytes_on_a_device(count: int, width: int, devices: int) -> int:
    """Returns the bytes of one device's shard of the vectors, and of a block of its scores."""
    return 4 * math.ceil(count / devices) * (width + _QUERY_BLOCK)


class ExactSearch:
    """Searches vectors [passages, width], which it divides by rows among this host's devices.

    Each device finds its own best rows and the host merges them. There is no collective, so a
    search cannot deadlock with the trainer's, or wait for a host.
    """

    def __init__(self, vectors: np.ndarray) -> None:
        self._mesh = Mesh(np.array(jax.local_devices()), ("rows",))
        self._count, width = vectors.shape
        per_device = math.ceil(self._count / self._mesh.size)

        def shard(index: Any) -> np.ndarray:
            part = vectors[index]
            missing = per_device - len(part)
            return np.pad(part, ((0, missing), (0, 0))) if missing else part

        shape = (per_device * self._mesh.size, width)
        sharding = NamedSharding(self._mesh, P("rows"))
        self._vectors = jax.make_array_from_callback(shape, sharding, shard)

    def nearest(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the best scores and rows, each [queries, k], for queries [queries, width]."""
        padded = np.pad(queries, ((0, -len(queries) % _QUERY_BLOCK), (0, 0)))
        # Rounded up to a power of two, so that few values of k compile.
        wanted = max(_LEAST_HITS, 1 << (k - 1).bit_length())
        per_device = min(wanted, len(self._vectors) // self._mesh.size)
        blocks = [
            _best_of_each_device(self._vectors, block, self._count, self._mesh, per_device)
            for block in np.split(padded, len(padded) // _QUERY_BLOCK)
        ]
        scores, rows = (np.concatenate(part)[: len(queries)] for part in zip(*blocks, strict=True))
        best = np.lexsort((rows, -scores))[:, :k]
        return np.take_along_axis(scores, best, 1), np.take_along_axis(rows, best, 1)


@functools.partial(jax.jit, static_argnames=("count", "mesh", "k"))
def _best_of_each_device(
    vectors: jax.Array, queries: ArrayLike, count: int, mesh: Mesh, k: int
) -> tuple[jax.Array, jax.Array]:
    """Returns each device's k best scores and their rows, each [queries, devices * k].

    Rows of `vectors` from `count` on are padding.
    """

    def on_device(shard: jax.Array, queries: ArrayLike) -> tuple[jax.Array, jax.Array]:
        first = jax.lax.axis_index("rows") * len(shard)
        # Accelerators round products by default, by more than near neighbours differ.
        scores = jnp.einsum("qd,nd->qn", queries, shard, precision="highest")
        is_padding = first + jnp.arange(len(shard)) >= count
        scores, rows = jax.lax.top_k(jnp.where(is_padding, -jnp.inf, scores), k)
        return scores, first + rows

    specs = (P("rows"), P())
    search = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=P(None, "rows"))
    return search(vectors, queries)
