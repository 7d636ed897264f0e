"""Reads Llama, and Mistral and SmolLM3, which differ from it only in what a layer sees."""

from jaxagents.models.architecture import Architecture, LayerKind, geglu, swiglu
from jaxagents.models.families.family import Config, Family, changed, sliding
from jaxagents.models.rope import Rope, read_rope, stretched_positions
from jaxagents.types.errors import UserError

GELU = "gelu_pytorch_tanh"
WINDOW = {"sliding_window": 4096}
_ACTIVATIONS = {"silu": swiglu, GELU: geglu}


def read_llama(config: Config) -> Architecture:
    """Returns the plain decoder, which every other family starts from."""
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    activation = config.get("hidden_activation") or config.get("hidden_act", "silu")
    if activation not in _ACTIVATIONS:
        raise UserError(f"Activation {activation!r} is not supported.")
    biased = ("q", "k", "v", "o") if config.get("attention_bias") else ()
    kv_heads = config.get("num_key_value_heads") or heads
    kind = LayerKind(read_rope(config, head_size), kv_heads, head_size)
    return Architecture(
        kinds=(kind,) * config["num_hidden_layers"],
        width=config["hidden_size"],
        mlp_width=config["intermediate_size"],
        heads=heads,
        vocab=config["vocab_size"],
        max_positions=stretched_positions(config),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        tied=config.get("tie_word_embeddings", False),
        biased=(*biased, "gate", "up", "down") if config.get("mlp_bias") else biased,
        activation=_ACTIVATIONS[activation],
    )


def read_mistral(config: Config) -> Architecture:
    """Returns a Llama that has a sliding window in every layer, if it has one at all."""
    return sliding(read_llama(config), config, lambda layer: True)


def _smollm3(config: Config) -> Architecture:
    arch = read_llama(config)
    interval = config.get("no_rope_layer_interval", 4)
    # Despite its name, this list has a 1 for each layer with RoPE.
    has_rope = config.get("no_rope_layers") or [(n + 1) % interval for n in range(arch.layers)]
    no_rotation = Rope((0.0,) * len(arch.ropes[0].frequencies))
    arch = changed(arch, lambda layer: not has_rope[layer], rope=no_rotation)
    return sliding(arch, config, lambda layer: not has_rope[layer])


FAMILIES = [
    Family("llama", "Llama", read_llama, {}),
    Family("mistral", "Mistral", read_mistral, {"use_sliding_window": True, **WINDOW}, "mistral3"),
    Family("smollm3", "SmolLM3", _smollm3, {"rope_theta": 2e6, "tie_word_embeddings": True}),
]
