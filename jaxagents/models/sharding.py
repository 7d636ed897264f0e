"""Builds the device mesh, and maps weights and batches onto it.

The mesh has three axes. `data` replicates the weights. `fsdp` shards them, and a layer gathers them
when it runs. `tensor` splits each product. Devices along `data` and `fsdp` get different rows of a
batch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxagents.models.architecture import Architecture, DeltaNet
from jaxagents.types.errors import UserError

AXES = ("data", "fsdp", "tensor")
ROWS = ("data", "fsdp")
"""The axes whose devices hold different data."""

# The mesh axis of each (out, in) dimension. Vectors are small, and are replicated.
_MATRIX_AXES = {
    **dict.fromkeys(("embed", "head", "q", "k", "v", "gate", "up"), ("tensor", "fsdp")),
    **dict.fromkeys(("expert_gate", "expert_up", "delta_qkv", "delta_gate"), ("tensor", "fsdp")),
    **dict.fromkeys(("o", "down", "expert_down", "delta_out"), ("fsdp", "tensor")),
}


def make_mesh(data: int = 1, fsdp: int = -1, tensor: int = 1, devices: Sequence = ()) -> Mesh:
    """Returns a mesh on the first devices. One size may be -1, which takes all that are left."""
    devices = _in_order(devices)
    shape = _mesh_shape(len(devices), data, fsdp, tensor)
    return Mesh(np.reshape(devices[: np.prod(shape)], shape), AXES)


def one_device_mesh() -> Mesh:
    """Returns a mesh of this host's first device, for work that involves no other."""
    return make_mesh(devices=jax.local_devices()[:1])


def make_meshes(
    data: int, fsdp: int, tensor: int, sampler_devices: int, devices: Sequence = ()
) -> tuple[Mesh, Mesh]:
    """Returns the learner's mesh and the sampler's.

    They are the same, unless the last `sampler_devices` are set apart for sampling.
    """
    devices = _in_order(devices)
    shapes = mesh_shapes(len(devices), data, fsdp, tensor, sampler_devices)
    learner = make_mesh(*shapes[0], devices=devices)
    sampler = make_mesh(*shapes[1], devices=devices[-sampler_devices:])
    learning, sampling = _hosts(learner.devices.flat), _hosts(sampler.devices.flat)
    if learning | sampling != _hosts(devices):
        raise UserError("The mesh must use every host.")
    if sampler_devices and len(learning | sampling) > 1 and learning & sampling:
        raise UserError("On several hosts, mesh.sampler_devices must come to whole hosts.")
    return learner, sampler


def _hosts(devices: Any) -> set[int]:
    return {device.process_index for device in devices}


def _in_order(devices: Sequence) -> list:
    """Sorts devices, by default all, host by host, so that a tensor group stays inside one.

    `jax.make_mesh` refuses several GPU nodes, and on a TPU pod it follows the torus across hosts.
    """
    return sorted(devices or jax.devices(), key=lambda device: (device.process_index, device.id))


def mesh_shapes(
    count: int, data: int, fsdp: int, tensor: int, sampler_devices: int
) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    """Returns the shapes of the learner's mesh and the sampler's, on `count` devices in all."""
    if sampler_devices >= count:
        raise UserError(f"mesh.sampler_devices must leave some of the {count} devices to learn on.")
    learner = _mesh_shape(count - sampler_devices, data, fsdp, tensor)
    tensor = learner[2]
    if sampler_devices % tensor:
        raise UserError(f"mesh.tensor is {tensor}, and must divide mesh.sampler_devices.")
    return learner, (1, sampler_devices // tensor, tensor) if sampler_devices else learner


def _mesh_shape(count: int, data: int, fsdp: int, tensor: int) -> tuple[int, int, int]:
    sizes = [data, fsdp, tensor]
    needed = int(np.prod([size for size in sizes if size != -1]))
    if sizes.count(-1) > 1 or any(size < 1 and size != -1 for size in sizes):
        raise UserError("Mesh sizes must be positive, and at most one of them may be -1.")
    if needed > count:
        factors = [n for n in range(1, count + 1) if count % n == 0]
        valid = [f"{d}x{count // d // t}x{t}" for t in factors for d in factors if d * t in factors]
        raise UserError(
            f"The mesh needs {needed} devices and there are {count}. "
            f"Meshes (data x fsdp x tensor) that use them all: {', '.join(valid)}."
        )
    data, fsdp, tensor = (count // needed if size == -1 else size for size in sizes)
    return data, fsdp, tensor


def replica_meshes(mesh: Mesh) -> list[Mesh]:
    """Returns a mesh for each of this host's sampler replicas.

    Each has only the tensor axis, so decoding gathers no weights.
    """
    groups = mesh.devices.reshape(-1, 1, 1, mesh.shape["tensor"])
    if any(len(_hosts(group.flat)) > 1 for group in groups):
        raise UserError(f"mesh.tensor must divide a host's {jax.local_device_count()} devices.")
    return [Mesh(group, AXES) for group in groups if jax.process_index() in _hosts(group.flat)]


def replica_shape(mesh: Mesh | AbstractMesh) -> AbstractMesh:
    """Returns a replica's mesh without its devices, so that all share their traced programs."""
    if isinstance(mesh, AbstractMesh):
        return AbstractMesh((1, 1, mesh.shape["tensor"]), AXES)
    return Mesh(mesh.devices[:1, :1], AXES).abstract_mesh


def heads_axis(arch: Architecture, mesh: Mesh) -> str | None:
    """Returns the mesh axis that splits the attention heads, or None if it does not divide them."""
    return None if arch.kv_heads % mesh.shape["tensor"] else "tensor"


def delta_axis(delta: DeltaNet, mesh: Mesh | AbstractMesh) -> str | None:
    """Returns the mesh axis that splits a Gated DeltaNet's heads, or None if it cannot."""
    return None if delta.key_heads % mesh.shape["tensor"] else "tensor"


def data_devices(mesh: Mesh) -> int:
    """Returns how many devices hold different rows of a batch."""
    return mesh.shape["data"] * mesh.shape["fsdp"]


def param_shardings(params: Any, arch: Architecture, mesh: Mesh, fsdp: bool = True) -> Any:
    """Returns shardings for weights, or for any tree that holds them, such as optimizer state.

    A dimension that its axis does not divide is replicated, so every mesh works. With `fsdp=False`,
    matrices are split only over the tensor axis.
    """

    def sharding(path: tuple, leaf: Any) -> NamedSharding:
        name = getattr(path[-1], "key", "")
        if name not in _MATRIX_AXES:
            return replicated(mesh)
        whole_heads = heads_axis(arch, mesh) or name not in ("q", "k", "v", "o")
        splits = {"tensor": whole_heads, "fsdp": fsdp}
        axes = [
            axis if size % mesh.shape[axis] == 0 and splits[axis] else None
            for axis, size in zip(_MATRIX_AXES[name], leaf.shape[-2:], strict=True)
        ]
        return NamedSharding(mesh, PartitionSpec(*[None] * (leaf.ndim - 2), *axes))

    return jax.tree.map_with_path(sharding, params)


def gathered(arch: Architecture, mesh: Mesh, dtype: Any, name: str, weight: jax.Array) -> jax.Array:
    """Returns a matrix in the compute type, with its FSDP shards joined. It is cast first."""
    stored = param_shardings({name: weight}, arch, mesh)[name]
    whole = param_shardings({name: weight}, arch, mesh, fsdp=False)[name]
    pin = jax.lax.with_sharding_constraint

    @jax.custom_vjp
    def gather(shard: jax.Array) -> jax.Array:
        return pin(pin(shard, stored), whole)

    # Each device needs the sum of only its own shard's gradient.
    gather.defvjp(lambda shard: (gather(shard), None), lambda _, d_whole: (pin(d_whole, stored),))
    return gather(weight.astype(dtype))


def per_device(function: Callable, mesh: Any, in_specs: Any, out_specs: Any) -> Callable:
    """Returns a function that runs `function` on each device's shard of its arguments."""
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


def on_replica(array: jax.Array, replica: Mesh) -> jax.Array:
    """Returns the same buffers as an array on one replica. Only `tensor` may split it."""
    shards = {shard.device: shard.data for shard in array.addressable_shards}
    sharding = NamedSharding(replica, array.sharding.spec)  # type: ignore[attr-defined]
    buffers = [shards[device] for device in replica.devices.flat]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, buffers)


def own_rows(mesh: Mesh) -> list[int]:
    """Returns the indices of the rows of a batch that this host's devices hold."""
    firsts = mesh.devices[:, :, 0].ravel()
    return [row for row, device in enumerate(firsts) if device.process_index == jax.process_index()]


def from_each_host(batch: Any, mesh: Mesh) -> Any:
    """Returns a global batch, of which each host gives the rows for its own devices."""
    if jax.process_count() == 1:
        return jax.device_put(batch, by_row(mesh))

    def spread(rows: np.ndarray) -> jax.Array:
        shape = (data_devices(mesh), *rows.shape[1:])
        return jax.make_array_from_process_local_data(by_row(mesh), rows, shape)

    return jax.tree.map(spread, batch)


def to_this_host(batch: jax.Array) -> np.ndarray:
    """Returns the rows of a global batch that this host's devices hold."""
    shards = {shard.index[0].start or 0: shard.data for shard in batch.addressable_shards}
    return np.concatenate([shards[row] for row in sorted(shards)])


def replicated(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that puts a whole array on every device."""
    return NamedSharding(mesh, PartitionSpec())


def by_row(mesh: Mesh) -> NamedSharding:
    """Returns a batch's sharding, which splits its first dimension over `data` and `fsdp`."""
    return NamedSharding(mesh, PartitionSpec(ROWS))
