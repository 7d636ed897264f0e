"""Reads gpt-oss, which has attention sinks, and experts with biases and a clamped activation."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from jaxagents.models.architecture import Architecture, Experts
from jaxagents.models.families.family import Config, Family, changed, sliding
from jaxagents.models.families.llama import read_llama

_DEFAULTS = {
    **{"head_dim": 64, "rope_theta": 150_000, "rms_norm_eps": 1e-5, "attention_bias": True},
    **{"use_sliding_window": True, "sliding_window": 128},
    **{"swiglu_alpha": 1.702, "swiglu_limit": 7.0},
}
_YARN = {
    **{"rope_type": "yarn", "factor": 32.0, "truncate": False},
    "original_max_position_embeddings": 4096,
}


@dataclass(frozen=True)
class _ClampedSwiglu:
    """Joins an expert's two hidden vectors. Both are clamped, and the second is raised by 1."""

    alpha: float
    limit: float

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        gate = jnp.minimum(gate, self.limit)
        return (
            gate * jax.nn.sigmoid(self.alpha * gate) * (jnp.clip(up, -self.limit, self.limit) + 1)
        )


def _gpt_oss(config: Config) -> Architecture:
    if not (config.get("rope_parameters") or config.get("rope_scaling")):
        config = {**config, "rope_parameters": _YARN}
    sizes = ("num_local_experts", "num_experts_per_tok", "intermediate_size")
    total, chosen, width = (config[key] for key in sizes)
    arch = sliding(read_llama(config), config, lambda layer: layer % 2 == 0)
    return replace(
        changed(arch, lambda layer: True, sparse=True),
        biased=(*arch.biased, "router", "expert_gate", "expert_up", "expert_down"),
        sinks=True,
        activation=_ClampedSwiglu(config["swiglu_alpha"], config["swiglu_limit"]),
        experts=Experts(total, chosen, width, normalised=True, stored="interleaved"),
        tensors=(("router", "mlp.router.weight"),),
        fits_float16=False,
    )


FAMILIES = [Family("gpt_oss", "GptOss", _gpt_oss, _DEFAULTS)]
