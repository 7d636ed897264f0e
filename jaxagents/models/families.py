"""Reads an `Architecture` from a `config.json`. Each family says what it changes in a Llama."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from jaxagents.models.architecture import Architecture, DeltaNet, Experts, LayerKind
from jaxagents.models.rope import Rope, read_rope, stretched_positions
from jaxagents.types.errors import UserError

Config = Mapping[str, Any]
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_GELU = "gelu_pytorch_tanh"
_REFUSED = (
    *("quantization_config", "rope_interleaved", "use_bidirectional_attention"),
    *("final_logit_softcapping", "attn_logit_softcapping"),
)


def _llama(config: Config) -> Architecture:
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    activation = config.get("hidden_activation") or config.get("hidden_act", "silu")
    if activation not in ("silu", _GELU):
        raise UserError(f"Activation {activation!r} is not supported.")
    biased = ("q", "k", "v", "o") if config.get("attention_bias") else ()
    return Architecture(
        kinds=(LayerKind(read_rope(config, head_size)),) * config["num_hidden_layers"],
        width=config["hidden_size"],
        mlp_width=config["intermediate_size"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_size=head_size,
        vocab=config["vocab_size"],
        max_positions=stretched_positions(config),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        tied=config.get("tie_word_embeddings", False),
        biased=(*biased, "gate", "up", "down") if config.get("mlp_bias") else biased,
        gelu=activation == _GELU,
    )


def _mistral(config: Config) -> Architecture:
    return _sliding(_llama(config), config, lambda layer: True)


def _smollm3(config: Config) -> Architecture:
    arch = _llama(config)
    interval = config.get("no_rope_layer_interval", 4)
    # Despite its name, this list has a 1 for each layer with RoPE.
    has_rope = config.get("no_rope_layers") or [(n + 1) % interval for n in range(arch.layers)]
    no_rotation = Rope((0.0,) * len(arch.ropes[0].frequencies))
    arch = _changed(arch, lambda layer: not has_rope[layer], rope=no_rotation)
    return _sliding(arch, config, lambda layer: not has_rope[layer])


def _qwen2(config: Config) -> Architecture:
    arch = replace(_llama(config), biased=("q", "k", "v"))
    return _sliding(arch, config, lambda layer: layer >= config.get("max_window_layers", 28))


def _qwen3(config: Config) -> Architecture:
    arch = replace(_llama(config), qk_norm=True)
    return _sliding(arch, config, lambda layer: layer >= config.get("max_window_layers", 28))


def _qwen3_moe(config: Config) -> Architecture:
    experts = Experts(
        config.get("num_local_experts") or config["num_experts"],
        config["num_experts_per_tok"],
        config["moe_intermediate_size"],
        config.get("norm_topk_prob", False),
    )
    dense = config.get("mlp_only_layers") or ()
    step = config.get("decoder_sparse_step", 1)
    arch = replace(_mistral(config), qk_norm=True, experts=experts, fits_float16=False)
    return _changed(arch, lambda layer: layer not in dense and (layer + 1) % step == 0, sparse=True)


def _gemma3(config: Config) -> Architecture:
    ropes = config.get("rope_parameters") or {}
    pattern = config.get("sliding_window_pattern", 6)
    arch = _llama({**config, "rope_parameters": ropes.get(_FULL)})
    local = {"rope_parameters": ropes.get(_SLIDING), "rope_theta": config["rope_local_base_freq"]}
    arch = _sliding(arch, config, lambda layer: (layer + 1) % pattern > 0)
    rope = read_rope({**config, **local, "rope_scaling": None}, arch.head_size)
    return replace(
        _changed(arch, lambda layer: arch.kinds[layer].window > 0, rope=rope),
        qk_norm=True,
        norms_add_one=True,
        output_norms=True,
        embed_scale=arch.width**0.5,
        query_scale=(arch.head_size / config["query_pre_attn_scalar"]) ** 0.5,
        fits_float16=False,
    )


def _qwen3_5(config: Config) -> Architecture:
    delta = DeltaNet(
        key_heads=config["linear_num_key_heads"],
        value_heads=config["linear_num_value_heads"],
        key_size=config["linear_key_head_dim"],
        value_size=config["linear_value_head_dim"],
        taps=config["linear_conv_kernel_dim"],
    )
    arch = replace(
        _llama(config),
        qk_norm=True,
        norms_add_one=True,
        gated_attention=True,
        delta=delta,
        fits_float16=False,
    )
    interval = config.get("full_attention_interval", 4)
    linear = _of_type(config, _LINEAR, lambda layer: (layer + 1) % interval > 0)
    return _changed(arch, linear, recurrent=True)


def _changed(arch: Architecture, where: Callable[[int], bool], **changes: Any) -> Architecture:
    """Changes fields of `LayerKind` in the layers whose index passes `where`."""
    kinds = (kind._replace(**changes) if where(n) else kind for n, kind in enumerate(arch.kinds))
    return replace(arch, kinds=tuple(kinds))


def _of_type(config: Config, name: str, default: Callable[[int], bool]) -> Callable[[int], bool]:
    """Returns a test of whether a layer has the type `name`, by `layer_types` or else `default`."""
    if not (types := config.get("layer_types")):
        return default
    if others := set(types) - {name, _FULL}:
        raise UserError(f"The layer type {min(others)!r} is not supported in this family.")
    return lambda layer: types[layer] == name


def _sliding(arch: Architecture, config: Config, default: Callable[[int], bool]) -> Architecture:
    """Gives the window to the sliding layers, which `layer_types` names, or else `default`."""
    window = config.get("use_sliding_window") and config.get("sliding_window")
    return _changed(arch, _of_type(config, _SLIDING, default), window=window or 0)


class _Family(NamedTuple):
    """Says how to read one `model_type`."""

    read: Callable[[Config], Architecture]
    model_class: str
    """Its class in transformers, without `ForCausalLM`."""
    defaults: Config
    """What transformers takes where a config is silent. Gemma's leave out most keys."""


_WINDOW = {"sliding_window": 4096}
_GEMMA3 = {
    **{"vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "head_dim": 256},
    **{"num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4},
    **{"max_position_embeddings": 131_072, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    **{"hidden_activation": _GELU, "query_pre_attn_scalar": 256, "tie_word_embeddings": True},
    **{"use_sliding_window": True, **_WINDOW},
}
_FAMILIES = {
    "llama": _Family(_llama, "Llama", {}),
    "mistral": _Family(_mistral, "Mistral", {"use_sliding_window": True, **_WINDOW}),
    "smollm3": _Family(_smollm3, "SmolLM3", {"rope_theta": 2e6, "tie_word_embeddings": True}),
    "qwen2": _Family(_qwen2, "Qwen2", _WINDOW),
    "qwen3": _Family(_qwen3, "Qwen3", {"head_dim": 128, **_WINDOW}),
    "qwen3_moe": _Family(_qwen3_moe, "Qwen3Moe", _WINDOW),
    "gemma3_text": _Family(_gemma3, "Gemma3", _GEMMA3),
    "qwen3_5_text": _Family(_qwen3_5, "Qwen3_5", {"head_dim": 256, "partial_rotary_factor": 0.25}),
}
_WITH_VISION = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text", "mistral3": "mistral"}
"""The `model_type`s that have a vision tower, and that of each one's text model."""


def has_vision(config: Config) -> bool:
    """Says whether a checkpoint holds a vision tower beside its text model."""
    return config.get("model_type") in _WITH_VISION


def text_config(config: Config) -> dict[str, Any]:
    """Returns the `config.json` of the text model alone. An unknown family is refused."""
    text = dict(config)
    if has_vision(config):
        outer = ("tie_word_embeddings", "eos_token_id", "quantization_config")
        text = {"model_type": _WITH_VISION[config["model_type"]], **config.get("text_config", {})}
        text |= {key: config[key] for key in outer if config.get(key) is not None}
    if (name := text.get("model_type")) not in _FAMILIES:
        known = ", ".join(sorted([*_FAMILIES, *_WITH_VISION]))
        raise UserError(f"Architecture {name!r} is not supported; use {known}.")
    return text | {"architectures": [f"{_FAMILIES[name].model_class}ForCausalLM"]}


def read_architecture(config: Config) -> Architecture:
    """Returns the architecture that a `config.json` describes, or refuses what we cannot run."""
    text = text_config(config)
    if feature := next(filter(text.get, _REFUSED), None):
        raise UserError(f"The model's config.json sets {feature}, which is not supported.")
    family = _FAMILIES[text["model_type"]]
    try:
        return family.read({**family.defaults, **text})
    except KeyError as missing:
        raise UserError(f"The model's config.json lacks {missing}.") from None
