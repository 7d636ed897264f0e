"""Loads a checkpoint's weights straight into their shards, with little of them on the host."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from safetensors import SafetensorError, safe_open

from jaxagents.models.architecture import Architecture
from jaxagents.models.checkpoints.fused import split_experts
from jaxagents.models.checkpoints.names import INDEX, TOWER_MODULES, tensor_names
from jaxagents.models.checkpoints.quantised import dequantised
from jaxagents.models.decoder import Params, param_shapes
from jaxagents.models.sharding import param_shardings
from jaxagents.support.hub import read_json
from jaxagents.types.errors import UserError

# Multi-token prediction heads are not run, and the config determines RoPE's frequencies.
_UNNEEDED = rf"{TOWER_MODULES}|(model\.)?mtp\..*|.*rotary_emb\.inv_freq"
_TYPES = {
    **{"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16},
    **{"F8_E4M3": jnp.float8_e4m3fn, "F8_E8M0": np.uint8, "U8": np.uint8},
}
_WHOLE_STACK = 2**27
"""A stack of more weights than this is read a layer at a time."""


def load_weights(folder: Path, arch: Architecture, mesh: Mesh, dtype: Any = jnp.float32) -> Params:
    """Reads each device's shard of each tensor straight onto that device, in `dtype`.

    A checkpoint with a missing, unused or misshapen tensor is refused before anything is read.
    """
    shapes = param_shapes(arch)
    config = read_json(folder / "config.json")
    stored = _map_tensors(folder)
    stored = split_experts(dequantised(stored, config.get("text_config", {}) | config), arch)
    _check_tensors(stored, shapes, arch, folder)

    def read(names: np.ndarray, shape: tuple[int, ...], sharding: NamedSharding) -> jax.Array:
        def read_shard(index: Any) -> np.ndarray:
            shard = np.empty(sharding.shard_shape(shape), dtype)
            for place, name in np.ndenumerate(names[(*index[: names.ndim], ...)]):
                shard[place] = stored[name][index[names.ndim :]]
            return shard

        return jax.make_array_from_callback(shape, sharding, read_shard)

    def load(path: tuple, leaf: Any, sharding: NamedSharding) -> jax.Array:
        names = tensor_names(path, arch)
        if not names.ndim or leaf.size <= _WHOLE_STACK:
            return read(names, leaf.shape, sharding)
        stack = jnp.zeros(leaf.shape, dtype, device=sharding)
        for period in range(len(names)):
            layer = read(names[period : period + 1], (1, *leaf.shape[1:]), sharding)
            # Waiting keeps the host from reading ahead of the devices.
            stack = _layer_writer(sharding)(stack, layer, period).block_until_ready()
            del layer
        return stack

    return jax.tree.map_with_path(load, shapes, param_shardings(shapes, arch, mesh))


@cache
def _layer_writer(sharding: NamedSharding) -> Any:
    """Returns a program that writes one layer into a stack, in place."""

    def write(stack: jax.Array, layer: jax.Array, period: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(stack, layer, period, 0)

    return jax.jit(write, donate_argnums=0, out_shardings=sharding)


def _map_tensors(folder: Path) -> dict[str, Any]:
    """Returns the text model's tensors, unread, by their names in a model with no vision tower."""
    file_of = read_json(folder / INDEX).get("weight_map", {})
    tensors: dict[str, Any] = {}
    for name in sorted(set(file_of.values())) or ["model.safetensors"]:
        header, data = _map_file(folder / name)
        for key, entry in header.items():
            if file_of.get(key, name) != name or re.fullmatch(_UNNEEDED, key):
                continue
            if entry["dtype"] not in _TYPES:
                raise UserError(f"Cannot read {key} in {folder}: its type is {entry['dtype']}.")
            tensor = data[slice(*entry["data_offsets"])].view(_TYPES[entry["dtype"]])
            tensors[re.sub(r"^(model\.)?language_model\.", r"\1", key)] = tensor.reshape(
                entry["shape"]
            )
    return tensors


def _map_file(file: Path) -> tuple[dict[str, Any], np.ndarray]:
    """Returns the list of a file's tensors, and its bytes as they lie on disk.

    safetensors only checks the file, as its reader for NumPy has no FP8 and no strided views.
    """
    try:
        with safe_open(file, "numpy"):
            content = np.memmap(file, mode="r")
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read the weights in {file}: {error}") from error
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header = json.loads(content[8:start].tobytes())
    header.pop("__metadata__", None)
    return header, np.asarray(content[start:])


def _check_tensors(stored: dict, shapes: Params, arch: Architecture, folder: Path) -> None:
    wanted = {
        name: leaf.shape[len(place) :]
        for path, leaf in jax.tree.leaves_with_path(shapes)
        for place, name in np.ndenumerate(tensor_names(path, arch))
    }
    unused = stored.keys() - wanted.keys()
    head, embed = "lm_head.weight", "model.embed_tokens.weight"
    if arch.tied and {head, embed} <= stored.keys() and np.array_equal(stored[head], stored[embed]):
        unused.remove(head)
    problems = {
        "lacks": wanted.keys() - stored.keys(),
        "holds unused": unused,
        "has a shape that config.json contradicts in": {
            name for name in wanted.keys() & stored if stored[name].shape != wanted[name]
        },
    }
    for problem, names in problems.items():
        if names:
            shown = ", ".join(sorted(names)[:5])
            raise UserError(f"The model in {folder} {problem} {len(names)} tensors: {shown}.")
