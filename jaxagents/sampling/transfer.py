"""Moves weights from the learner's devices to the sampler's, and never through a host's memory."""

import math
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxagents.distributed import hosts
from jaxagents.models.architecture import Architecture
from jaxagents.models.decoder import Params
from jaxagents.models.sharding import param_shardings
from jaxagents.models.weights import cast


def moved(params: Params, arch: Architecture, dtype: Any, source: Mesh, target: Mesh) -> Params:
    """A host with none of the `source` devices gives only shapes."""
    layout = param_shardings(params, arch, target)
    if jax.process_count() == 1:
        return jax.device_put(cast(params, dtype), layout)
    return jax.tree.map(lambda leaf, to: _across_hosts(leaf, dtype, source, to), params, layout)


def _across_hosts(leaf: Any, dtype: Any, source: Mesh, to: NamedSharding) -> Any:
    """A program runs on one mesh. So each side lays its rows into an array that spans both."""
    flatten, cross, unflatten, rows = _programs(leaf.shape, jnp.dtype(dtype), source, to)
    gives = hosts.index() in hosts.of(source)
    own = flatten(leaf) if gives else flatten()
    crossed = cross(_with_shards(own, rows["both"], len(rows["both"].device_set)))
    crossed.block_until_ready()  # One at a time, which bounds the memory that crossing takes.
    if gives:
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=to)
    return unflatten(_with_shards(crossed, rows["target"], len(to.device_set)))


def _with_shards(array: jax.Array, sharding: NamedSharding, rows: int) -> jax.Array:
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays((rows, array.shape[1]), sharding, shards)


@cache
def _programs(shape: tuple[int, ...], dtype: Any, source: Mesh, to: NamedSharding) -> tuple:
    """Every array has a row for each device. The side that does not hold the weights has zeros."""
    assert isinstance(to.mesh, Mesh)
    givers, takers, size = source.devices.ravel(), to.mesh.devices.ravel(), math.prod(shape)
    sides = {"source": givers, "target": takers, "both": np.concatenate([givers, takers])}
    rows = {
        name: NamedSharding(Mesh(own, "rows"), PartitionSpec("rows")) for name, own in sides.items()
    }

    def in_rows(values: jax.Array, count: int) -> jax.Array:
        return jnp.pad(values.ravel()[:size], (0, -size % count)).reshape(count, -1)

    def cross(both: jax.Array) -> jax.Array:
        return jnp.pad(in_rows(both[: len(givers)], len(takers)), ((len(givers), 0), (0, 0)))

    if hosts.index() in hosts.of(source):
        flatten = jax.jit(
            lambda x: in_rows(x.astype(dtype), len(givers)), out_shardings=rows["source"]
        )
    else:
        empty = (len(takers), -(-size // len(givers)))
        flatten = jax.jit(lambda: jnp.zeros(empty, dtype), out_shardings=rows["target"])
    unflatten = jax.jit(lambda x: x.ravel()[:size].reshape(shape), out_shardings=to)
    return flatten, jax.jit(cross, out_shardings=rows["both"]), unflatten, rows
