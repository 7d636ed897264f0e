"""Lists the accelerator's workloads, whose models are only shapes. It imports no JAX."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from jaxagents.types.errors import UserError


def _config(family: str, *sizes: int, tied: bool) -> dict[str, Any]:
    names = ["num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"]
    names += ["num_key_value_heads", "head_dim", "vocab_size"]
    fixed = {"model_type": family, "tie_word_embeddings": tied, "max_position_embeddings": 32_768}
    return dict(zip(names, sizes, strict=True)) | fixed


QWEN3_0_6B = _config("qwen3", 28, 1024, 3072, 16, 8, 128, 151_936, tied=True)
QWEN3_1_7B = _config("qwen3", 28, 2048, 6144, 16, 8, 128, 151_936, tied=True)
QWEN3_4B = _config("qwen3", 36, 2560, 9728, 32, 8, 128, 151_936, tied=True)
LLAMA_8B = _config("llama", 32, 4096, 14_336, 32, 8, 128, 128_256, tied=False)


@dataclass(frozen=True)
class Shaped:
    """Describes a workload on random weights, which needs no network."""

    kind: Literal["search", "decode", "update"]
    model: Mapping[str, Any]
    """The model's `config.json`."""
    tasks: int
    """The tasks of a step, for each device."""
    lora_rank: int = 0

    def cut(self, width: int | None = None, layers: int | None = None) -> "Shaped":
        """Returns the same workload on a narrower or shallower model, with the same vocabulary."""
        model = dict(self.model)
        has_bad_width = width is not None and (width < 32 or width % 32 != 0)
        if has_bad_width or (layers is not None and layers < 1):
            raise UserError("--width must be a positive multiple of 32, and --layers at least 1.")
        if layers:
            model["num_hidden_layers"] = layers
        if width:
            share = width / model["hidden_size"]
            sharing = model["num_attention_heads"] // model["num_key_value_heads"]
            kv_heads = max(int(model["num_key_value_heads"] * share), 1)
            model |= {
                "hidden_size": width,
                "intermediate_size": int(model["intermediate_size"] * share),
                "num_key_value_heads": kv_heads,
                "num_attention_heads": kv_heads * sharing,
                "head_dim": min(model["head_dim"], width // sharing),
            }
        return replace(self, model=model)


SHAPED = {
    "search-0.6b": Shaped("search", QWEN3_0_6B, 64),  # One device's share of MHGPO's 512 on 8.
    "search-1.7b": Shaped("search", QWEN3_1_7B, 32, lora_rank=16),
    "search-8b": Shaped("search", LLAMA_8B, 24, lora_rank=16),
    "decode-8b": Shaped("decode", LLAMA_8B, 16, lora_rank=16),
    "update-0.6b": Shaped("update", QWEN3_0_6B, 4),
    "update-4b": Shaped("update", QWEN3_4B, 4, lora_rank=16),
}
