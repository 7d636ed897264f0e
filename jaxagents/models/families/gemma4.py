"""Reads Gemma 4, whose full layers have heads of their own, and whose experts join an MLP."""

from dataclasses import replace
from typing import Any

import jax

from jaxagents.models.architecture import Architecture, Experts, LayerKind
from jaxagents.models.families import gemma3
from jaxagents.models.families.family import FULL, SLIDING, Config, Family, of_type
from jaxagents.models.families.llama import read_llama
from jaxagents.models.layer import Layer
from jaxagents.models.rope import read_rope
from jaxagents.types.errors import UserError

_TENSORS = gemma3.TENSORS | {
    **{f"expert_{name}": f"experts.{{}}.{name}_proj.weight" for name in ("gate", "up", "down")},
    "router": "router.proj.weight",
    "router_norm": "router.scale",
    "expert_scale": "router.per_expert_scale",
    "experts_norm": "pre_feedforward_layernorm_2.weight",
    "experts_output_norm": "post_feedforward_layernorm_2.weight",
    "dense_output_norm": "post_feedforward_layernorm_1.weight",
    "layer_scale": "layer_scalar",
}
_DEFAULTS = gemma3.DEFAULTS | {
    **{"vocab_size": 262_144, "num_hidden_layers": 30, "sliding_window": 512},
    **{"global_head_dim": 512, "hidden_size_per_layer_input": 256},
}
_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _gemma4(config: Config) -> Architecture:
    for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if config.get(key):
            raise UserError(f"This Gemma 4 sets {key}, as E2B and E4B do, which is not supported.")
    if config.get("use_bidirectional_attention") == "all":
        raise UserError("This Gemma 4 attends in both directions, so it cannot write text.")
    experts = None
    if config.get("enable_moe_block"):
        sizes = ("num_experts", "top_k_experts", "moe_intermediate_size")
        total, chosen, width = (config[key] for key in sizes)
        experts = Experts(total, chosen, width, normalised=True, stored="fused")
    arch = read_llama({**config, "rope_parameters": None})
    return replace(
        arch,
        kinds=tuple(_kind(config, layer) for layer in range(arch.layers)),
        qk_norm=True,
        value_norm=True,
        output_norms=True,
        embed_scale=arch.width**0.5,
        logit_cap=config.get("final_logit_softcapping") or 0.0,
        experts=experts,
        feed_forward=_feed_forward,
        tensors=tuple(_TENSORS.items()),
        fits_float16=False,
    )


def _kind(config: Config, layer: int) -> LayerKind:
    # transformers makes the last layer a full one, whatever `layer_types` says.
    is_last = layer == config["num_hidden_layers"] - 1
    slides = of_type(config, SLIDING, lambda layer: (layer + 1) % 6 > 0)(layer) and not is_last
    keys_are_values = bool(config.get("attention_k_eq_v")) and not slides
    heads = {key: config[key] for key in ("num_key_value_heads", "head_dim")}
    if "per_layer_config" in config:  # This is how transformers saves what the others publish.
        changes = {int(n): keys for n, keys in (config["per_layer_config"] or {}).items()}
        if others := changes.get(layer, {}).keys() - heads.keys():
            raise UserError(f"The model's per_layer_config sets {min(others)}: not supported.")
        heads |= changes.get(layer, {})
    elif not slides:
        heads["head_dim"] = config["global_head_dim"]
        if keys_are_values and config.get("num_global_key_value_heads"):
            heads["num_key_value_heads"] = config["num_global_key_value_heads"]
    rope = (config.get("rope_parameters") or _ROPES)[SLIDING if slides else FULL]
    return LayerKind(
        read_rope({**config, "rope_parameters": rope}, heads["head_dim"]),
        heads["num_key_value_heads"],
        heads["head_dim"],
        window=config["sliding_window"] if slides else 0,
        sparse=bool(config.get("enable_moe_block")),
        query_scale=heads["head_dim"] ** 0.5,  # Its scores are not scaled down.
        keys_are_values=keys_are_values,
    )


def _feed_forward(layer: Layer, x: jax.Array, replayed: Any) -> tuple[jax.Array, Any]:
    """Adds the MLP and any experts, each under norms of its own, and scales the whole stream."""
    out, routes = layer.mlp(layer.norm("mlp_norm", x)), None
    if experts := layer.arch.experts:
        for_router = layer.norm("router_norm", x) * layer.arch.width**-0.5
        scales = layer.factors("expert_scale", experts.total)
        routed, routes = layer.experts(layer.norm("experts_norm", x), for_router, replayed, scales)
        out = layer.norm("dense_output_norm", out) + layer.norm("experts_output_norm", routed)
    scale = jax.lax.stop_gradient(layer.factors("layer_scale", 1))  # It is not a trained weight.
    return (x + layer.norm("mlp_output_norm", out)) * scale.astype(x.dtype), routes


_READS = ("final_logit_softcapping", "use_bidirectional_attention")
FAMILIES = [Family("gemma4_text", "Gemma4", _gemma4, _DEFAULTS, "gemma4", _READS)]
