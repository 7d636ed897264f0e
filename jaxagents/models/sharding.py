"""Builds the device mesh, and maps weights and batches onto it.

| Axis | Its devices share | A layer's weights are |
| --- | --- | --- |
| `data` | nothing: each has its own packs | copied |
| `fsdp` | the weights, and have their own packs | sharded, and gathered when it runs |
| `expert` | a layer's experts, and have their own packs | as for `fsdp`, but experts stay put |
| `context` | the tokens of one pack | as for `fsdp` |
| `tensor` | each product | split |
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxagents.models.architecture import Architecture, DeltaNet
from jaxagents.types.errors import UserError

AXES = ("data", "fsdp", "expert", "context", "tensor")
ROWS = ("data", "fsdp", "expert")
"""The axes whose devices hold different packs."""
TOKENS = (*ROWS, "context")
"""The axes whose devices hold different tokens."""

# How each (out, in) dimension is split. Vectors and most adapters are small, and are replicated.
_MATRIX_AXES: dict[str, tuple[str | None, str | None]] = {
    **dict.fromkeys(("embed", "head", "q", "k", "v", "gate", "up"), ("tensor", "fsdp")),
    **dict.fromkeys(("expert_gate", "expert_up", "delta_qkv", "delta_gate"), ("tensor", "fsdp")),
    **dict.fromkeys(("o", "down", "expert_down", "delta_out"), ("fsdp", "tensor")),
    **dict.fromkeys(("expert_gate_b", "expert_up_b"), ("tensor", None)),
    "expert_gate_a": (None, "fsdp"),
    "expert_down_a": (None, "tensor"),
    "expert_down_b": ("fsdp", None),
}

Shape = tuple[int, ...]
"""The size of each of a mesh's `AXES`."""


def make_mesh(
    data: int = 1,
    fsdp: int = -1,
    tensor: int = 1,
    devices: Sequence = (),
    *,
    expert: int = 1,
    context: int = 1,
) -> Mesh:
    """Returns a mesh on the first devices. One size may be -1, which takes all that are left."""
    devices = _in_order(devices)
    return _mesh_of(_mesh_shape(len(devices), (data, fsdp, expert, context, tensor)), devices)


def _mesh_of(shape: Shape, devices: list) -> Mesh:
    return Mesh(np.reshape(devices[: math.prod(shape)], shape), AXES)


def one_device_mesh() -> Mesh:
    """Returns a mesh of this host's first device, for work that involves no other."""
    return make_mesh(devices=jax.local_devices()[:1])


def make_meshes(
    data: int, fsdp: int, tensor: int, sampler_devices: int, devices: Sequence = (), **others: int
) -> tuple[Mesh, Mesh]:
    """Returns the learner's mesh and the sampler's.

    They are the same, unless the last `sampler_devices` are set apart for sampling. `others` are
    the sizes of `expert` and `context`.
    """
    devices = _in_order(devices)
    shapes = mesh_shapes(len(devices), data, fsdp, tensor, sampler_devices, **others)
    learner = _mesh_of(shapes[0], devices)
    sampler = _mesh_of(shapes[1], devices[-sampler_devices:])
    groups = learner.devices.reshape(data_devices(learner), -1)
    if learner.shape["context"] > 1 and any(len(_hosts(group)) > 1 for group in groups):
        raise UserError("mesh.context times mesh.tensor must divide a host's devices.")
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
    count: int,
    data: int,
    fsdp: int,
    tensor: int,
    sampler_devices: int,
    expert: int = 1,
    context: int = 1,
) -> tuple[Shape, Shape]:
    """Returns the shapes of the learner's mesh and the sampler's, on `count` devices in all."""
    if sampler_devices >= count:
        raise UserError(f"mesh.sampler_devices must leave some of the {count} devices to learn on.")
    learner = _mesh_shape(count - sampler_devices, (data, fsdp, expert, context, tensor))
    tensor = learner[-1]
    if sampler_devices % tensor:
        raise UserError(f"mesh.tensor is {tensor}, and must divide mesh.sampler_devices.")
    return learner, (1, sampler_devices // tensor, 1, 1, tensor) if sampler_devices else learner


def _mesh_shape(count: int, sizes: Shape) -> Shape:
    needed = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) > 1 or any(size < 1 and size != -1 for size in sizes):
        raise UserError("Mesh sizes must be positive, and at most one of them may be -1.")
    if needed > count:
        factors = [n for n in range(1, count + 1) if count % n == 0]
        valid = [f"{d}x{count // d // t}x{t}" for t in factors for d in factors if d * t in factors]
        raise UserError(
            f"The mesh needs {needed} devices and there are {count}. Meshes (data x fsdp x tensor) "
            f"that use them all: {', '.join(valid)}. mesh.expert and mesh.context divide fsdp."
        )
    return tuple(count // needed if size == -1 else size for size in sizes)


def replica_meshes(mesh: Mesh) -> list[Mesh]:
    """Returns a mesh for each of this host's sampler replicas.

    Each has only the tensor axis, so decoding gathers no weights.
    """
    groups = mesh.devices.reshape(-1, 1, 1, 1, 1, mesh.shape["tensor"])
    if any(len(_hosts(group.flat)) > 1 for group in groups):
        raise UserError(f"mesh.tensor must divide a host's {jax.local_device_count()} devices.")
    return [Mesh(group, AXES) for group in groups if jax.process_index() in _hosts(group.flat)]


def first_replica(mesh: Mesh) -> Mesh:
    """Returns the mesh of the first sampler replica, on whichever host that is."""
    return Mesh(mesh.devices[:1, :1, :1, :1], AXES)


def replica_shape(mesh: Mesh | AbstractMesh) -> AbstractMesh:
    """Returns a replica's mesh without its devices, so that all share their traced programs."""
    if isinstance(mesh, AbstractMesh):
        return AbstractMesh((1, 1, 1, 1, mesh.shape["tensor"]), AXES)
    return first_replica(mesh).abstract_mesh


def heads_axis(arch: Architecture, mesh: Mesh) -> str | None:
    """Returns the mesh axis that splits the attention heads, or None if it does not divide them."""
    return None if any(kind.kv_heads % mesh.shape["tensor"] for kind in arch.kinds) else "tensor"


def with_context(axis: str | None) -> tuple[str, ...]:
    """Returns the axes that split the heads inside the update's attention or recurrence."""
    return (axis, "context") if axis else ("context",)


def experts_axis(experts: int, mesh: Mesh | AbstractMesh) -> str | None:
    """Returns the mesh axis that spreads so many experts, or None if every device has them all."""
    return "expert" if mesh.shape["expert"] > 1 and experts % mesh.shape["expert"] == 0 else None


def delta_axis(delta: DeltaNet, mesh: Mesh | AbstractMesh) -> str | None:
    """Returns the mesh axis that splits a Gated DeltaNet's heads, or None if it cannot."""
    return None if delta.key_heads % mesh.shape["tensor"] else "tensor"


def data_devices(mesh: Mesh) -> int:
    """Returns how many packs the mesh takes at once."""
    return math.prod(mesh.shape[axis] for axis in ROWS)


def token_devices(mesh: Mesh) -> int:
    """Returns how many devices hold different tokens."""
    return data_devices(mesh) * mesh.shape["context"]


def param_shardings(
    params: Any, arch: Architecture, mesh: Mesh, fsdp: bool = True, spread: bool = False
) -> Any:
    """Returns shardings for weights, or for any tree that holds them, such as optimizer state.

    A dimension that its axes do not divide is replicated, so every mesh works. With `fsdp=False`,
    matrices are split only over the tensor axis, and with `spread` experts also stay apart.
    """
    has_whole_heads = heads_axis(arch, mesh)

    def sharding(path: tuple, leaf: Any) -> NamedSharding:
        name = getattr(path[-1], "key", "")
        if name not in _MATRIX_AXES:
            return replicated(mesh)
        lead: list[str | None] = [None] * (leaf.ndim - 2)
        if name.startswith("expert_") and (fsdp or spread):
            lead[-1] = experts_axis(leaf.shape[-3], mesh)
        others = [axis for axis in ("expert", "context") if mesh.shape[axis] > 1]
        splits = {
            "fsdp": ["fsdp", *(axis for axis in others if axis not in lead)] if fsdp else [],
            "tensor": ["tensor"] if has_whole_heads or name not in ("q", "k", "v", "o") else [],
            None: [],
        }
        matrix = [
            tuple(splits[kind]) if size % math.prod(map(mesh.shape.get, splits[kind])) == 0 else ()
            for kind, size in zip(_MATRIX_AXES[name], leaf.shape[-2:], strict=True)
        ]
        return NamedSharding(mesh, PartitionSpec(*lead, *(axes or None for axes in matrix)))

    return jax.tree.map_with_path(sharding, params)


def gathered(arch: Architecture, mesh: Mesh, dtype: Any, name: str, weight: jax.Array) -> jax.Array:
    """Returns a matrix in the compute type, with its FSDP shards joined. It is cast first."""
    stored = param_shardings({name: weight}, arch, mesh)[name]
    whole = param_shardings({name: weight}, arch, mesh, fsdp=False, spread=True)[name]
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
    firsts = mesh.devices[..., 0, 0].ravel()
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
    """Returns a batch's sharding, which gives each device along `ROWS` its own packs."""
    return NamedSharding(mesh, PartitionSpec(ROWS))
