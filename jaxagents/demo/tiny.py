"""Writes a small random model as a Hugging Face folder, so that it loads like any other."""

import json
from collections.abc import Sequence
from pathlib import Path

import jax
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from jaxagents.models.decoder import init_params
from jaxagents.models.families import read_architecture
from jaxagents.models.weights import save_weights

_CONTROLS = ["<|unknown|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
_MARKS = [*"0123456789", "\n", ",", ".", ":", "?"]
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% if m.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def write_word_tokenizer(folder: Path, words: Sequence[str]) -> dict[str, int]:
    """It has a token for each word, and any other word is the unknown token. Returns their ids."""
    vocabulary = list(dict.fromkeys([*_CONTROLS, *_MARKS, *words]))
    ids = {word: index for index, word in enumerate(vocabulary)}
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token=_CONTROLS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\w+|\n|\S"), "removed", invert=True)
    tokenizer.add_special_tokens(_CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "unk_token": _CONTROLS[0],
        "eos_token": _CONTROLS[1],
        "chat_template": _TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config, indent=2))
    return ids


def write_tiny_model(folder: Path, words: Sequence[str]) -> None:
    """A two-layer Qwen3."""
    ids = write_word_tokenizer(folder, words)
    config = {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 16,
        "vocab_size": len(ids),
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": True,
        "eos_token_id": ids[_CONTROLS[1]],
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    arch = read_architecture(config)
    save_weights(jax.jit(init_params, static_argnums=0)(arch, jax.random.key(0)), arch, folder)
