"""The shape of a decoder, read from a Hugging Face `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxagents.types.errors import UserError

_FAMILIES = ("llama", "qwen2", "qwen3")


@dataclass(frozen=True)
class Architecture:
    """Llama 3.x, SmolLM2, Qwen2/2.5 and Qwen3 differ only in these values."""

    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    max_positions: int
    norm_eps: float
    rope_frequencies: tuple[float, ...]
    tied: bool
    biased: tuple[str, ...]
    """The projections that have a bias."""
    qk_norm: bool
    adapter_scale: float = 1.0
    """LoRA's alpha over its rank, for weights that have an adapter."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
        _refuse_unsupported(config)
        family = config["model_type"]
        biased: tuple[str, ...] = ()
        if family == "qwen2":
            biased = ("q", "k", "v")
        elif config.get("attention_bias"):
            biased = ("q", "k", "v", "o")
        if family == "llama" and config.get("mlp_bias"):
            biased += ("gate", "up", "down")
        try:
            heads = config["num_attention_heads"]
            usual_head_size = 128 if family == "qwen3" else config["hidden_size"] // heads
            head_size = config.get("head_dim") or usual_head_size
            return cls(
                layers=config["num_hidden_layers"],
                width=config["hidden_size"],
                mlp_width=config["intermediate_size"],
                heads=heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_size=head_size,
                vocab=config["vocab_size"],
                max_positions=config["max_position_embeddings"],
                norm_eps=config.get("rms_norm_eps", 1e-6),
                rope_frequencies=tuple(rope_frequencies(config, head_size).tolist()),
                tied=config.get("tie_word_embeddings", False),
                biased=biased,
                qk_norm=family == "qwen3",
            )
        except KeyError as missing:
            raise UserError(f"The model's config.json lacks {missing}.") from None


def _refuse_unsupported(config: Mapping[str, Any]) -> None:
    family = config.get("model_type")
    if family not in _FAMILIES:
        raise UserError(f"Architecture {family!r} is not supported; use {', '.join(_FAMILIES)}.")
    if config.get("hidden_act", "silu") != "silu":
        raise UserError(f"Activation {config['hidden_act']!r} is not supported.")
    for feature in ("use_sliding_window", "quantization_config", "rope_interleaved"):
        if config.get(feature):
            raise UserError(f"The model's config.json sets {feature}, which is not supported.")


def rope_frequencies(config: Mapping[str, Any], head_size: int) -> np.ndarray:
    """Reads both spellings: `rope_theta` with `rope_scaling`, and `rope_parameters`."""
    rope = {**(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
    theta = rope.get("rope_theta") or config.get("rope_theta") or 10_000.0
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        raise UserError("Partial rotary embeddings are not supported.")
    frequencies = float(theta) ** -(np.arange(0, head_size, 2) / head_size)
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    if scaling == "default":
        return frequencies
    if scaling == "linear":
        return frequencies / rope["factor"]
    if scaling == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        unscaled = np.clip((turns - low) / (high - low), 0, 1)
        return frequencies * (unscaled + (1 - unscaled) / rope["factor"])
    raise UserError(f"RoPE scaling {scaling!r} is not supported; use default, linear or llama3.")
