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
    """Returns the weights in `dtype` on the `target` mesh. Every host must call it.

    A host with none of the `source` devices gives only shapes, and one with none of the `target`
    devices gets only shapes.
    """
    layout = param_shardings(params, arch, target)
    if jax.process_count() == 1:
        return jax.device_put(cast(params, dtype), layout)
    return jax.tree.map(lambda leaf, to: _across_hosts(leaf, dtype, source, to), params, layout)


def _across_hosts(leaf: Any, dtype: Any, source: Mesh, to: NamedSharding) -> Any:
    """Moves one array between hosts.

    A program runs on one mesh. So each side lays its rows into an array that spans both meshes.
    """
    flatten, cross, unflatten, rows = _programs(leaf.shape, jnp.dtype(dtype), source, to)
    gives = hosts.index() in hosts.of(source)
    local_rows = flatten(leaf) if gives else flatten()
    crossed = cross(_with_shards(local_rows, rows["both"]))
    crossed.block_until_ready()  # One at a time, which bounds the memory that crossing takes.
    if gives:
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=to)
    return unflatten(_with_shards(crossed, rows["target"]))


def _with_shards(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Returns this host's rows of `array` as part of another, which has a row for each device."""
    shape = (sharding.num_devices, array.shape[1])
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


@cache
def _programs(shape: tuple[int, ...], dtype: Any, source: Mesh, to: NamedSharding) -> tuple:
    """Returns programs that flatten an array, cross and restore it, and each side's sharding.

    Every flat array has a row for each device. The side that does not hold the weights has zeros.
    """
    assert isinstance(to.mesh, Mesh)
    size = math.prod(shape)
    givers, takers = source.devices.ravel(), to.mesh.devices.ravel()
    sides = {"source": givers, "target": takers, "both": np.concatenate([givers, takers])}
    rows = {side: NamedSharding(Mesh(sides[side], "rows"), PartitionSpec("rows")) for side in sides}

    def in_rows(values: jax.Array, count: int) -> jax.Array:
        return jnp.pad(values.ravel()[:size], (0, -size % count)).reshape(count, -1)

    def cross(both: jax.Array) -> jax.Array:
        return jnp.pad(in_rows(both[: len(givers)], len(takers)), ((len(givers), 0), (0, 0)))

    if hosts.index() in hosts.of(source):
        flatten = jax.jit(
            lambda x: in_rows(x.astype(dtype), len(givers)), out_shardings=rows["source"]
        )
    else:
        empty = (len(takers), math.ceil(size / len(givers)))
        flatten = jax.jit(lambda: jnp.zeros(empty, dtype), out_shardings=rows["target"])
    unflatten = jax.jit(lambda x: x.ravel()[:size].reshape(shape), out_shardings=to)
    return flatten, jax.jit(cross, out_shardings=rows["both"]), unflatten, rows
