"""Reads an `Architecture` from a `config.json`. Each family says what it changes in a Llama.

To add a family, write a module with its `FAMILIES`, and list the module here.
"""

from typing import Any

from jaxagents.models.architecture import Architecture
from jaxagents.models.checkpoints.quantised import check_quantisation
from jaxagents.models.families import gemma3, gemma4, gpt_oss, llama, qwen, qwen3_5
from jaxagents.models.families.family import Config
from jaxagents.types.errors import UserError

_MODULES = (llama, qwen, qwen3_5, gemma3, gemma4, gpt_oss)
_FAMILIES = {family.model_type: family for module in _MODULES for family in module.FAMILIES}
_WITH_VISION = {
    family.with_vision: name for name, family in _FAMILIES.items() if family.with_vision
}
"""The `model_type`s that have a vision tower, and that of each one's text model."""
_REFUSED = (
    *("rope_interleaved", "use_bidirectional_attention"),
    *("final_logit_softcapping", "attn_logit_softcapping"),
)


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
    family = _FAMILIES[text["model_type"]]
    if feature := next((key for key in _REFUSED if text.get(key) and key not in family.reads), ""):
        raise UserError(f"The model's config.json sets {feature}, which is not supported.")
    check_quantisation(text)
    try:
        return family.read({**family.defaults, **text})
    except KeyError as missing:
        raise UserError(f"The model's config.json lacks {missing}.") from None
