"""Says what a checkpoint calls each of our parameters."""

import numpy as np

from jaxagents.models.architecture import Architecture

INDEX = "model.safetensors.index.json"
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
_TENSORS = {name: f"{module}.weight" for name, module in _MODULES.items()} | {
    "delta_offset": "linear_attn.dt_bias",
    "delta_speed": "linear_attn.A_log",
    "sinks": "self_attn.sinks",
}
"""The usual tensor of each of a layer's parameters. `{}` stands for an expert's number."""

_TOWERS = "vision_tower|visual|multi_modal_projector|embed_vision|audio_tower|embed_audio"
TOWER_MODULES = rf"(model\.)?({_TOWERS})\..*"
"""Matches the modules that a multimodal checkpoint has beside its text model."""


def name_in_layer(parameter: str, arch: Architecture) -> str:
    """Returns the name of a parameter's tensor within its layer."""
    if parameter.endswith("_bias"):
        return module_of(parameter.removesuffix("_bias"), arch) + ".bias"
    return dict(arch.tensors).get(parameter) or _TENSORS[parameter]


def module_of(matrix: str, arch: Architecture) -> str:
    """Returns the name of the module that holds a matrix, within its layer."""
    return name_in_layer(matrix, arch).removesuffix(".weight")


def experts_module(arch: Architecture) -> str:
    """Returns the name of the module that holds all of a layer's experts, within that layer."""
    return module_of("expert_gate", arch).partition(".{}")[0]


def tensor_names(path: tuple, arch: Architecture) -> np.ndarray:
    """Returns the names of the tensors that make up the parameter at `path` in the weights.

    The array has the parameter's stacked axes: [], [periods] or [periods, experts].
    """
    name = path[-1].key
    if len(path) == 1:
        return np.array(f"{_OUTSIDE_LAYERS[name]}.weight", object)
    tensor = name_in_layer(name, arch)
    first = int(path[1].key) if len(path) == 3 else 0
    names = [f"model.layers.{layer}.{tensor}" for layer in range(first, arch.layers, arch.period)]
    if arch.experts and "{}" in tensor:
        experts = range(arch.experts.total)
        return np.array([[name.format(expert) for expert in experts] for name in names], object)
    return np.array(names, object)
