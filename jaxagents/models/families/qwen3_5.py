"""Reads Qwen3.5, a hybrid of attention and Gated DeltaNet layers, with and without experts."""

from dataclasses import replace
from typing import Any

import jax

from jaxagents.models.architecture import Architecture, DeltaNet, Experts
from jaxagents.models.families.family import Config, Family, changed, of_type
from jaxagents.models.families.llama import read_llama
from jaxagents.models.layer import Layer

_TENSORS = {
    **{name: f"mlp.shared_expert.{name}_proj.weight" for name in ("gate", "up", "down")},
    "shared_gate": "mlp.shared_expert_gate.weight",
}


def _dense(config: Config) -> Architecture:
    delta = DeltaNet(
        key_heads=config["linear_num_key_heads"],
        value_heads=config["linear_num_value_heads"],
        key_size=config["linear_key_head_dim"],
        value_size=config["linear_value_head_dim"],
        taps=config["linear_conv_kernel_dim"],
    )
    arch = replace(
        read_llama(config),
        qk_norm=True,
        norms_add_one=True,
        gated_attention=True,
        delta=delta,
        fits_float16=False,
    )
    interval = config.get("full_attention_interval", 4)
    linear = of_type(config, "linear_attention", lambda layer: (layer + 1) % interval > 0)
    return changed(arch, linear, recurrent=True)


def _with_experts(config: Config) -> Architecture:
    sizes = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")
    total, chosen, width = (config[key] for key in sizes)
    arch = replace(
        _dense({**config, "intermediate_size": config["shared_expert_intermediate_size"]}),
        experts=Experts(total, chosen, width, normalised=True),
        feed_forward=_with_a_shared_expert,
        tensors=tuple(_TENSORS.items()),
    )
    return changed(arch, lambda layer: True, sparse=True)


def _with_a_shared_expert(layer: Layer, x: jax.Array, replayed: Any) -> tuple[jax.Array, Any]:
    """Adds the token's experts, and under a gate the one that all tokens share, which is an MLP."""
    normed = layer.norm("mlp_norm", x)
    routed, routes = layer.experts(normed, normed, replayed)
    gate = jax.nn.sigmoid(layer.linear("shared_gate", normed, 1))
    return x + routed + gate * layer.mlp(normed), routes


_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25}
FAMILIES = [
    Family("qwen3_5_text", "Qwen3_5", _dense, _DEFAULTS, "qwen3_5"),
    Family("qwen3_5_moe_text", "Qwen3_5Moe", _with_experts, _DEFAULTS, "qwen3_5_moe"),
]
