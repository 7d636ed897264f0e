"""Reads Qwen2, and Qwen3 with and without experts."""

from dataclasses import replace

from jaxagents.models.architecture import Architecture, Experts
from jaxagents.models.families.family import Config, Family, changed, sliding
from jaxagents.models.families.llama import WINDOW, read_llama, read_mistral


def _qwen2(config: Config) -> Architecture:
    arch = replace(read_llama(config), biased=("q", "k", "v"))
    return sliding(arch, config, lambda layer: layer >= config.get("max_window_layers", 28))


def _qwen3(config: Config) -> Architecture:
    arch = replace(read_llama(config), qk_norm=True)
    return sliding(arch, config, lambda layer: layer >= config.get("max_window_layers", 28))


def _qwen3_moe(config: Config) -> Architecture:
    experts = Experts(
        config.get("num_local_experts") or config["num_experts"],
        config["num_experts_per_tok"],
        config["moe_intermediate_size"],
        config.get("norm_topk_prob", False),
    )
    dense = config.get("mlp_only_layers") or ()
    step = config.get("decoder_sparse_step", 1)
    arch = replace(read_mistral(config), qk_norm=True, experts=experts, fits_float16=False)
    return changed(arch, lambda layer: layer not in dense and (layer + 1) % step == 0, sparse=True)


FAMILIES = [
    Family("qwen2", "Qwen2", _qwen2, WINDOW),
    Family("qwen3", "Qwen3", _qwen3, {"head_dim": 128, **WINDOW}),
    Family("qwen3_moe", "Qwen3Moe", _qwen3_moe, WINDOW),
]
