"""Reads and writes decoder weights and LoRA adapters as Hugging Face safetensors.

One of our parameters stacks a matrix over layers, and over experts, where a checkpoint has a tensor
for each. `_tensor_names` maps between the two.
"""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, reduce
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
from jaxagents.support.hub import read_json
from jaxagents.types.errors import UserError

_INDEX = "model.safetensors.index.json"
_OUTSIDE_LAYERS = {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
_MODULES = {
    **{name: f"self_attn.{name}_proj" for name in ("q", "k", "v", "o")},
    **{name: f"self_attn.{name}" for name in ("q_norm", "k_norm")},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"expert_{name}": f"mlp.experts.{{}}.{name}_proj" for name in ("gate", "up", "down")},
    "router": "mlp.gate",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "delta_qkv": "linear_attn.in_proj_qkv",
    "delta_gate": "linear_attn.in_proj_z",
    "delta_beta": "linear_attn.in_proj_b",
    "delta_step": "linear_attn.in_proj_a",
    "delta_conv": "linear_attn.conv1d",
    "delta_norm": "linear_attn.norm",
    "delta_out": "linear_attn.out_proj",
}
"""The module that holds each of a layer's parameters. `{}` stands for an expert's number."""
_MODULES_WITH_OUTPUT_NORMS = _MODULES | {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_BARE_TENSORS = {"delta_offset": "linear_attn.dt_bias", "delta_speed": "linear_attn.A_log"}
"""The parameters whose tensors end in neither `.weight` nor `.bias`."""
_FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""The tensors that hold all of a layer's experts, and the matrices whose rows each one joins."""
_VISION_MODULES = r"(model\.)?(vision_tower|visual|multi_modal_projector)\..*"
# Multi-token prediction heads are not run, and the config determines RoPE's frequencies.
_UNNEEDED = rf"{_VISION_MODULES}|(model\.)?mtp\..*|.*rotary_emb\.inv_freq"


def _tensor_names(path: tuple, arch: Architecture) -> np.ndarray:
    """Returns the names of the tensors that make up the parameter at `path` in the weights.

    The array has the parameter's stacked axes: [], [periods] or [periods, experts].
    """
    name = path[-1].key
    if len(path) == 1:
        return np.array(f"{_OUTSIDE_LAYERS[name]}.weight", object)
    modules = _MODULES_WITH_OUTPUT_NORMS if arch.output_norms else _MODULES
    kind = "bias" if name.endswith("_bias") else "weight"
    tensor = _BARE_TENSORS.get(name) or f"{modules[name.removesuffix('_bias')]}.{kind}"
    first = int(path[1].key) if len(path) == 3 else 0
    names = [f"model.layers.{layer}.{tensor}" for layer in range(first, arch.layers, arch.period)]
    if arch.experts and "{}" in tensor:
        experts = range(arch.experts.total)
        return np.array([[name.format(expert) for expert in experts] for name in names], object)
    return np.array(names, object)


def load_weights(folder: Path, arch: Architecture, mesh: Mesh, dtype: Any = jnp.float32) -> Params:
    """Reads each device's shard of each tensor straight onto that device.

    A checkpoint with a missing, unused or misshapen tensor is refused before anything is read.
    """
    shapes = param_shapes(arch)
    with ExitStack() as files:
        stored = _split_fused_experts(_open_tensors(folder, files), arch, folder)
        _check_tensors(stored, shapes, arch, folder)

        def load(path: tuple, shape: Any, sharding: Any) -> jax.Array:
            names = _tensor_names(path, arch)

            def read_shard(index: Any) -> np.ndarray:
                shard = np.empty(sharding.shard_shape(shape.shape), dtype)
                for place, name in np.ndenumerate(names):
                    shard[place] = stored[name][index[names.ndim :]]
                return shard

            return jax.make_array_from_callback(shape.shape, sharding, read_shard)

        return jax.tree.map_with_path(load, shapes, param_shardings(shapes, arch, mesh))


def _open_tensors(folder: Path, files: ExitStack) -> dict[str, Any]:
    """Returns the text model's tensors, unread, by their names in a model with no vision tower."""
    file_of = read_json(folder / _INDEX).get("weight_map", {})
    tensors: dict[str, Any] = {}
    for name in sorted(set(file_of.values())) or ["model.safetensors"]:
        try:
            file = files.enter_context(safe_open(folder / name, "numpy"))
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read the weights in {folder / name}: {error}") from error
        for key in file.keys():  # noqa: SIM118
            if file_of.get(key, name) == name and not re.fullmatch(_UNNEEDED, key):
                tensors[re.sub(r"^(model\.)?language_model\.", r"\1", key)] = file.get_slice(key)
    return tensors


@dataclass(frozen=True)
class _ExpertMatrix:
    """Stands for one expert's matrix inside a fused tensor. It reads only what is indexed."""

    fused: Any  # [experts, outputs, inputs]
    expert: int
    rows: range

    def get_shape(self) -> list[int]:
        """Returns the matrix's shape, as a safetensors slice does."""
        return [len(self.rows), self.fused.get_shape()[2]]

    def __getitem__(self, index: Any) -> np.ndarray:
        rows = self.rows[index[0]]
        return self.fused[self.expert, rows.start : rows.stop, index[1]]


def _split_fused_experts(stored: dict, arch: Architecture, folder: Path) -> dict[str, Any]:
    """Replaces each fused tensor in `stored` by the experts' matrices that it holds."""
    for name, fused in list(stored.items()):
        module, _, kind = name.rpartition(".")
        if not (arch.experts and module.endswith(".experts") and kind in _FUSED_EXPERTS):
            continue
        parts = _FUSED_EXPERTS[kind]
        widths = (arch.experts.width, arch.width)
        rows, columns = widths[::-1] if kind == "down_proj" else widths
        if fused.get_shape() != (wanted := [arch.experts.total, len(parts) * rows, columns]):
            raise UserError(
                f"The model in {folder} has fused experts of shape {fused.get_shape()} in {name}. "
                f"By its config.json, [experts, outputs, inputs] is {wanted}."
            )
        del stored[name]
        for expert, part in np.ndindex(arch.experts.total, len(parts)):
            if (key := f"{module}.{expert}.{parts[part]}.weight") in stored:
                raise UserError(f"The model in {folder} holds {module} both fused and one by one.")
            stored[key] = _ExpertMatrix(fused, expert, range(part * rows, (part + 1) * rows))
    return stored


def _check_tensors(stored: dict, shapes: Params, arch: Architecture, folder: Path) -> None:
    wanted = {
        name: list(leaf.shape[len(place) :])
        for path, leaf in jax.tree.leaves_with_path(shapes)
        for place, name in np.ndenumerate(_tensor_names(path, arch))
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


@partial(jax.jit, static_argnums=1)
def cast(params: Params, dtype: Any) -> Params:
    """Returns a copy of the weights in `dtype`, made by one program for all the arrays."""
    return jax.tree.map(lambda leaf: jnp.array(leaf, dtype), params)


@jax.jit
def checksum(params: Params) -> jax.Array:
    """Returns a 32-bit checksum of the weights' bits.

    Integers sum alike in any order, so it is the same on any mesh.
    """

    def sum_of_bits(leaf: jax.Array) -> jax.Array:
        return jax.lax.bitcast_convert_type(leaf.astype(np.float32), np.uint32).sum()

    return reduce(lambda total, bits: 31 * total + bits, map(sum_of_bits, jax.tree.leaves(params)))


def save_weights(params: Params, arch: Architecture, folder: Path, file_bytes: int = 2**32) -> None:
    """Writes the weights in files of about `file_bytes` each, and an index if there are several."""
    total = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    file_of: dict[str, str] = {}
    for number, tensors in enumerate(_in_files(params, arch, file_bytes), 1):
        name = f"model-{number:05d}.safetensors" if total > file_bytes else "model.safetensors"
        _save(tensors, folder / name)
        file_of |= dict.fromkeys(tensors, name)
    if total > file_bytes:
        index = {"metadata": {"total_size": total}, "weight_map": file_of}
        (folder / _INDEX).write_text(json.dumps(index, indent=2))


def _in_files(params: Params, arch: Architecture, limit: int) -> Iterator[dict[str, np.ndarray]]:
    """Yields the tensors of each file, so that the host never holds the whole model."""
    tensors: dict[str, np.ndarray] = {}
    for path, leaf in jax.tree.leaves_with_path(params):
        stacked = np.asarray(leaf)
        for place, name in np.ndenumerate(_tensor_names(path, arch)):
            if tensors and sum(x.nbytes for x in tensors.values()) + stacked[place].nbytes > limit:
                yield tensors
                tensors = {}
            tensors[name] = np.ascontiguousarray(stacked[place])
    yield tensors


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
    prefix = "base_model.model.model.language_model" if vision else "base_model.model.model"
    tensors = {}
    targets = set()
    for first, stack in enumerate(stacks(adapter["layers"])):
        for key, leaf in stack.items():
            name, _, half = key.rpartition("_")
            # peft would take a bare `up_proj` to mean the experts too.
            targets.add(_MODULES[name] if arch.experts else _MODULES[name].rpartition(".")[2])
            rank = leaf.shape[1 if half == "a" else 2]
            for period, matrix in enumerate(np.asarray(leaf)):
                module = f"{prefix}.layers.{period * arch.period + first}.{_MODULES[name]}"
                tensors[f"{module}.lora_{half.upper()}.weight"] = matrix.copy()
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": rank * arch.adapter_scale,
        "target_modules": sorted(targets),
    }
    if vision:
        # A tower's projections may have the same names as the text model's.
        config["exclude_modules"] = _VISION_MODULES
        # With a task type, peft's Auto classes would load Qwen3.5's text model, whose keys differ.
        config["task_type"] = None
        loader = "AutoModelForImageTextToText"
        config["auto_mapping"] = {"parent_library": "transformers", "base_model_class": loader}
    _save(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
