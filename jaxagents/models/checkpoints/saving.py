"""Writes weights as transformers reads them, and LoRA adapters as peft does."""

import json
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxagents.models.architecture import Architecture
from jaxagents.models.checkpoints.fused import FUSED, fused_experts, joined_outputs
from jaxagents.models.checkpoints.names import (
    INDEX,
    TOWER_MODULES,
    experts_module,
    module_of,
    tensor_names,
)
from jaxagents.models.decoder import Params, stacks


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
        (folder / INDEX).write_text(json.dumps(index, indent=2))


def _in_files(params: Params, arch: Architecture, limit: int) -> Iterator[dict[str, np.ndarray]]:
    """Yields the tensors of each file, so that the host never holds the whole model."""
    tensors: dict[str, np.ndarray] = {}
    for name, tensor in _tensors(params, arch):
        if tensors and sum(x.nbytes for x in tensors.values()) + tensor.nbytes > limit:
            yield tensors
            tensors = {}
        tensors[name] = np.ascontiguousarray(tensor)
    yield tensors


def _tensors(params: Params, arch: Architecture) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each tensor with its name, and the experts in the layout of their family."""
    is_fused = arch.experts and arch.experts.stored != "apart"
    for path, leaf in jax.tree.leaves_with_path(params):
        names = tensor_names(path, arch)
        if not (is_fused and names.ndim == 2):
            stacked = np.asarray(leaf)
            yield from ((name, stacked[place]) for place, name in np.ndenumerate(names))
    if is_fused:
        period = stacks(params["layers"])
        for layer in range(arch.layers):
            for name, tensor in fused_experts(
                period[layer % arch.period], layer // arch.period, arch
            ):
                yield f"model.layers.{layer}.{experts_module(arch)}.{name}", tensor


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
    modules: set[str] = set()
    parameters: set[str] = set()
    for first, stack in enumerate(stacks(adapter["layers"])):
        stack = jax.device_get(stack)
        for period in range(arch.layers // arch.period):
            layer = {key: leaf[period] for key, leaf in stack.items()}
            for module, halves in _as_in_peft(layer, arch):
                name = f"{prefix}.layers.{period * arch.period + first}.{module}"
                tensors[f"{name}.lora_A.weight"], tensors[f"{name}.lora_B.weight"] = map(
                    np.ascontiguousarray, halves
                )
        for module in (module_of(key[:-2], arch) for key in stack if not key.startswith("expert_")):
            # peft would take a bare `up_proj` to mean the experts too.
            modules.add(module if arch.experts else module.rpartition(".")[2])
        if "expert_gate_a" in stack:
            parameters |= {f"{experts_module(arch)}.{kind}" for kind in FUSED}
    rank = next(
        x.shape[-2] for path, x in jax.tree.leaves_with_path(adapter) if path[-1].key.endswith("_a")
    )
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": rank * arch.adapter_scale,
        "target_modules": sorted(modules),
    }
    if parameters:
        config["target_parameters"] = sorted(parameters)
    if vision:
        # A tower's projections may have the same names as the text model's.
        config["exclude_modules"] = TOWER_MODULES
        # With a task type, peft's Auto classes would load Qwen3.5's text model, whose keys differ.
        config["task_type"] = None
        loader = "AutoModelForImageTextToText"
        config["auto_mapping"] = {"parent_library": "transformers", "base_model_class": loader}
    _save(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def _as_in_peft(layer: Params, arch: Architecture) -> Iterator[tuple[str, tuple]]:
    """Yields the name of each of a layer's adapted modules, with its A and B."""
    for name in (key.removesuffix("_a") for key in layer if key.endswith("_a")):
        if not name.startswith("expert_"):
            yield module_of(name, arch), (layer[f"{name}_a"], layer[f"{name}_b"])
    if "expert_gate_a" not in layer:
        return
    # peft wraps the experts' module once for each fused tensor, and the first is innermost.
    for nesting, parts in zip((".base_layer", ""), FUSED.values(), strict=True):
        a = layer[f"expert_{parts[0]}_a"]
        b = joined_outputs([layer[f"expert_{part}_b"] for part in parts], arch)
        # Its A is [experts * rank, inputs], and its B is [outputs, rank * experts].
        halves = a.reshape(-1, a.shape[-1]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        yield experts_module(arch) + nesting, halves
