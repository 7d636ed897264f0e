"""Reads and writes decoder weights as Hugging Face safetensors."""

import functools
import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxagents.models.architecture import Architecture
from jaxagents.models.decoder import Params, param_shapes, stacks
from jaxagents.models.sharding import param_shardings
from jaxagents.models.tensor_names import (
    FUSED_EXPERTS,
    VISION_MODULES,
    in_text_model,
    module_of,
    stored_names,
)
from jaxagents.support.hub import read_json
from jaxagents.types.errors import UserError

_INDEX = "model.safetensors.index.json"


def load_weights(folder: Path, arch: Architecture, mesh: Mesh, dtype: Any = jnp.float32) -> Params:
    """Reads each device's share of each tensor straight onto that device."""
    shapes = param_shapes(arch)
    with ExitStack() as files:
        stored = _split_fused_experts(_open_tensors(folder, files), arch, folder)
        _check_tensors(stored, shapes, arch, folder)

        def load(path: tuple, shape: Any, sharding: Any) -> jax.Array:
            names = stored_names(path, arch)

            def share(index: Any) -> np.ndarray:
                own = np.empty(sharding.shard_shape(shape.shape), dtype)
                for place, name in np.ndenumerate(names):
                    own[place] = stored[name][index[names.ndim :]]
                return own

            return jax.make_array_from_callback(shape.shape, sharding, share)

        return jax.tree.map_with_path(load, shapes, param_shardings(shapes, arch, mesh))


@partial(jax.jit, static_argnums=1)
def cast(params: Params, dtype: Any) -> Params:
    """A copy, made by one program for all the arrays."""
    return jax.tree.map(lambda leaf: jnp.array(leaf, dtype), params)


def _open_tensors(folder: Path, files: ExitStack) -> dict[str, Any]:
    file_of = read_json(folder / _INDEX).get("weight_map", {})
    tensors: dict[str, Any] = {}
    for name in sorted(set(file_of.values())) or ["model.safetensors"]:
        try:
            file = files.enter_context(safe_open(folder / name, "numpy"))
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read the weights in {folder / name}: {error}") from error
        keys = {in_text_model(key): key for key in file.keys() if file_of.get(key, name) == name}  # noqa: SIM118
        tensors |= {own: file.get_slice(key) for own, key in keys.items() if own}
    return tensors


@dataclass(frozen=True)
class _ExpertMatrix:
    """One expert's matrix inside a fused tensor. It reads like a tensor of its own, lazily."""

    fused: Any
    expert: int
    rows: range

    def get_shape(self) -> list[int]:
        """Returns the matrix's shape, as a safetensors slice does."""
        return [len(self.rows), self.fused.get_shape()[2]]

    def __getitem__(self, index: Any) -> np.ndarray:
        rows = self.rows[index[0]]
        return self.fused[self.expert, rows.start : rows.stop, index[1]]


def _split_fused_experts(stored: dict, arch: Architecture, folder: Path) -> dict[str, Any]:
    """Returns `stored` with each fused tensor replaced by the experts' matrices that it holds."""
    tensors = dict(stored)
    for name, fused in stored.items():
        module, _, kind = name.rpartition(".")
        if not (arch.experts and module.endswith(".experts") and kind in FUSED_EXPERTS):
            continue
        parts, rows, columns = FUSED_EXPERTS[kind], arch.experts.width, arch.width
        if kind == "down_proj":
            rows, columns = columns, rows
        if fused.get_shape() != (wanted := [arch.experts.total, len(parts) * rows, columns]):
            raise UserError(
                f"The model in {folder} has fused experts of shape {fused.get_shape()} in {name}. "
                f"By its config.json, [experts, outputs, inputs] is {wanted}."
            )
        matrices = {
            f"{module}.{expert}.{part}.weight": _ExpertMatrix(
                fused, expert, range(place * rows, (place + 1) * rows)
            )
            for expert in range(arch.experts.total)
            for place, part in enumerate(parts)
        }
        if matrices.keys() & stored.keys():
            raise UserError(f"The model in {folder} holds {module} both fused and one by one.")
        del tensors[name]
        tensors |= matrices
    return tensors


def _check_tensors(stored: dict, shapes: Params, arch: Architecture, folder: Path) -> None:
    wanted = {
        name: list(leaf.shape[len(place) :])
        for path, leaf in jax.tree.leaves_with_path(shapes)
        for place, name in np.ndenumerate(stored_names(path, arch))
    }
    unused = stored.keys() - wanted.keys()
    head, embed = map(stored.get, ("lm_head.weight", "model.embed_tokens.weight"))
    if arch.tied and head and embed and np.array_equal(head[:], embed[:]):
        unused.remove("lm_head.weight")
    problems = {
        "lacks": wanted.keys() - stored.keys(),
        "holds unused": unused,
        "has a shape that config.json contradicts in": {
            name for name in wanted.keys() & stored if stored[name].get_shape() != wanted[name]
        },
    }
    for problem, names in problems.items():
        if names:
            shown = ", ".join(sorted(names)[:5])
            raise UserError(f"The model in {folder} {problem} {len(names)} tensors: {shown}.")


@jax.jit
def checksum(params: Params) -> jax.Array:
    """Of every bit. Integers sum alike in any order, so it is the same on any mesh."""

    def bits(leaf: jax.Array) -> jax.Array:
        return jax.lax.bitcast_convert_type(leaf.astype(np.float32), np.uint32).sum()

    return functools.reduce(lambda total, one: 31 * total + one, map(bits, jax.tree.leaves(params)))


def save_weights(params: Params, arch: Architecture, folder: Path, file_bytes: int = 2**32) -> None:
    """Writes files of about `file_bytes` each, and an index if there are several."""
    total = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    file_of: dict[str, str] = {}
    for number, tensors in enumerate(_in_files(params, arch, file_bytes), 1):
        name = f"model-{number:05d}.safetensors" if total > file_bytes else "model.safetensors"
        _save(tensors, folder / name)
        file_of |= dict.fromkeys(tensors, name)
    if total > file_bytes:
        index = {"metadata": {"total_size": total}, "weight_map": file_of}
        (folder / _INDEX).write_text(json.dumps(index, indent=2))


def _save(tensors: dict[str, np.ndarray], file: Path) -> None:
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"{file.name}: {error}") from error
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read it.


def save_adapter(
    adapter: Params, arch: Architecture, folder: Path, base: str | None, vision: bool = False
) -> None:
    """Writes a LoRA adapter as peft does.

    Args:
        adapter: The trained A and B matrices.
        arch: The architecture of the text model.
        folder: An existing folder.
        base: The hub name or folder of the checkpoint that the adapter goes on, if it has one.
        vision: Whether that checkpoint has a vision tower, which nests its text model deeper.
    """
    inside = "model.language_model" if vision else "model"
    tensors, modules = {}, set()
    for first, stack in enumerate(stacks(adapter["layers"])):
        for key, leaf in stack.items():
            name, _, half = key.rpartition("_")
            for period, matrix in enumerate(np.asarray(leaf)):
                module = f"{inside}.layers.{period * arch.period + first}.{module_of(name, arch)}"
                tensors[f"base_model.model.{module}.lora_{half.upper()}.weight"] = matrix.copy()
                # peft would take a bare `up_proj` to mean the experts too.
                modules.add(module_of(name, arch) if arch.experts else module.rpartition(".")[2])
                rank = matrix.shape[half == "b"]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": rank * arch.adapter_scale,
        "target_modules": sorted(modules),
    }
    if vision:
        # A tower's projections may have the same names as the text model's.
        config["exclude_modules"] = VISION_MODULES
        # With a task type, peft's Auto classes would load Qwen3.5's text model, whose keys differ.
        config["task_type"] = None
        config["auto_mapping"] = {
            "parent_library": "transformers",
            "base_model_class": "AutoModelForImageTextToText",
        }
    _save(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def _in_files(params: Params, arch: Architecture, limit: int) -> Iterator[dict[str, np.ndarray]]:
    tensors: dict[str, np.ndarray] = {}
    for path, leaf in jax.tree.leaves_with_path(params):
        whole = np.asarray(leaf)
        for place, name in np.ndenumerate(stored_names(path, arch)):
            tensor = whole[place]
            if tensors and sum(t.nbytes for t in tensors.values()) + tensor.nbytes > limit:
                yield tensors
                tensors = {}
            tensors[name] = np.ascontiguousarray(tensor)
    yield tensors
