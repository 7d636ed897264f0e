"""The shapes of the papers' models, as their config.json files give them."""

_KEYS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"),
    *("num_key_value_heads", "vocab_size", "tie_word_embeddings", "max_position_embeddings"),
)
_SHAPES = {
    "mhgpo": ("llama", 32, 4096, 14336, 32, 8, 128_256, False, 131_072),
    "agentflow": ("qwen2", 28, 3584, 18944, 28, 4, 152_064, False, 32_768),
    "opd": ("qwen3", 36, 2560, 9728, 32, 8, 151_936, True, 262_144),
    "0.6b": ("qwen3", 28, 1024, 3072, 16, 8, 151_936, True, 40_960),
}
MODEL_OF = {recipe: dict(zip(_KEYS, shape, strict=True)) for recipe, shape in _SHAPES.items()}
QWEN3_30B_A3B = dict(
    zip(_KEYS, ("qwen3_moe", 48, 2048, 6144, 32, 4, 151_936, False, 40_960), strict=True)
)
QWEN3_30B_A3B |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
QWEN3_30B_A3B |= {"moe_intermediate_size": 768, "norm_topk_prob": True}
QWEN3_5_9B = dict(
    zip(_KEYS, ("qwen3_5_text", 32, 4096, 12_288, 16, 4, 248_320, False, 262_144), strict=True)
)
QWEN3_5_9B |= {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_conv_kernel_dim": 4,
}
QWEN3_5_9B |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
