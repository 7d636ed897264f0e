"""Writes a small random model as a Hugging Face folder, so that it loads like any other."""

import json
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from jaxagents.models.decoder import Params, init_params
from jaxagents.models.families import read_architecture
from jaxagents.models.weights import save_weights

TINY, MATCHING = "tiny", "tiny-matching"

_HEAD, _THETA = 16, 10_000.0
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


def write_tiny_model(folder: Path, words: Sequence[str], kind: str = TINY) -> None:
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
        "head_dim": _HEAD,
        "vocab_size": len(ids),
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        "rope_theta": _THETA,
        "tie_word_embeddings": True,
        "eos_token_id": ids[_CONTROLS[1]],
    }
    config |= {"attention_bias": True} if kind == MATCHING else {}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    arch = read_architecture(config)
    params = jax.jit(init_params, static_argnums=0)(arch, jax.random.key(0))
    save_weights(_matching(params) if kind == MATCHING else params, arch, folder)


def _matching(params: Params) -> Params:
    """Heads start by attending to like tokens and copying them, and one to the token before.

    Pretraining gives a real model such heads. Without them, a warm start of a minute seldom
    learns to look up a name. The scales were tuned on that task.
    """
    layers = {name: 0.375 * w if w.ndim == 3 else w for name, w in params["layers"].items()}
    layers |= {"k": layers["q"], "o": 3 * layers["v"].mT}
    # RoPE turns the query back onto a key that is one position ahead of it.
    turns = _THETA ** -np.linspace(0, 1, _HEAD // 2, endpoint=False)
    for name, angles in (("q_bias", 0 * turns), ("k_bias", turns)):
        bias = 6 * (turns > 0.05) * np.stack([np.cos(angles), np.sin(angles)])
        layers[name] = layers[name].at[0, :_HEAD].set(bias.ravel())
    return params | {"embed": 1.25 * params["embed"], "layers": layers}
