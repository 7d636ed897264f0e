"""Reads Gemma 3, whose sliding layers have a RoPE of their own, and whose outputs are normed."""

from dataclasses import replace

from jaxagents.models.architecture import Architecture
from jaxagents.models.families.family import FULL, SLIDING, Config, Family, changed, sliding
from jaxagents.models.families.llama import GELU, read_llama
from jaxagents.models.rope import read_rope

TENSORS = {
    "attention_output_norm": "post_attention_layernorm.weight",
    "mlp_norm": "pre_feedforward_layernorm.weight",
    "mlp_output_norm": "post_feedforward_layernorm.weight",
}
DEFAULTS = {
    **{"vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "head_dim": 256},
    **{"num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4},
    **{"max_position_embeddings": 131_072, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    **{"hidden_activation": GELU, "query_pre_attn_scalar": 256, "tie_word_embeddings": True},
    **{"use_sliding_window": True, "sliding_window": 4096},
}


def _gemma3(config: Config) -> Architecture:
    ropes = config.get("rope_parameters") or {}
    pattern = config.get("sliding_window_pattern", 6)
    arch = read_llama({**config, "rope_parameters": ropes.get(FULL)})
    local = {"rope_parameters": ropes.get(SLIDING), "rope_theta": config["rope_local_base_freq"]}
    arch = sliding(arch, config, lambda layer: (layer + 1) % pattern > 0)
    rope = read_rope({**config, **local, "rope_scaling": None}, arch.head_size)
    query_scale = (arch.head_size / config["query_pre_attn_scalar"]) ** 0.5
    arch = changed(arch, lambda layer: True, query_scale=query_scale)
    return replace(
        changed(arch, lambda layer: arch.kinds[layer].window > 0, rope=rope),
        qk_norm=True,
        norms_add_one=True,
        output_norms=True,
        embed_scale=arch.width**0.5,
        tensors=tuple(TENSORS.items()),
        fits_float16=False,
    )


FAMILIES = [Family("gemma3_text", "Gemma3", _gemma3, DEFAULTS, "gemma3")]
