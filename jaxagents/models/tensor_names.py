"""What Hugging Face checkpoints call each weight."""

import re

import numpy as np

from jaxagents.models.architecture import Architecture

_OUTER = {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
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
_WITH_OUTPUT_NORMS = {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_BARE = {"delta_offset": "linear_attn.dt_bias", "delta_speed": "linear_attn.A_log"}
FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""The tensors that hold all of a layer's experts, and the matrices whose rows each one joins."""
VISION_MODULES = r"(model\.)?(vision_tower|visual|multi_modal_projector)\..*"
"""A pattern for the name of anything that only serves images."""
# Multi-token prediction heads are not run, and the config determines RoPE's frequencies.
_UNNEEDED = rf"{VISION_MODULES}|(model\.)?mtp\..*|.*rotary_emb\.inv_freq"


def module_of(name: str, arch: Architecture) -> str:
    return (_MODULES | _WITH_OUTPUT_NORMS if arch.output_norms else _MODULES)[name]


def stored_names(path: tuple, arch: Architecture) -> np.ndarray:
    """The tensors of a parameter, as an array over its stacked layers and experts."""
    name = path[-1].key
    if len(path) == 1:
        return np.array(f"{_OUTER[name]}.weight", object)
    kind = "bias" if name.endswith("_bias") else "weight"
    tensor = _BARE.get(name) or f"{module_of(name.removesuffix('_bias'), arch)}.{kind}"
    layers = range(int(path[1].key) if len(path) == 3 else 0, arch.layers, arch.period)
    names = [f"model.layers.{layer}.{tensor}" for layer in layers]
    if arch.experts and "{}" in tensor:
        return np.array([list(map(one.format, range(arch.experts.total))) for one in names], object)
    return np.array(names, object)


def in_text_model(name: str) -> str | None:
    """A tensor's name in a checkpoint of the text model alone, or None if it is not needed."""
    if re.fullmatch(_UNNEEDED, name):
        return None
    return re.sub(r"^(model\.)?language_model\.", r"\1", name)
