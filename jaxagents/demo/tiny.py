"""Writes a small random model as a Hugging Face folder, so that it loads like any other."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from jaxagents.models.checkpoints.saving import save_weights
from jaxagents.models.decoder import Params, init_params
from jaxagents.models.families import read_architecture

TINY, MATCHING = "tiny", "tiny-matching"

_HEAD_SIZE = 16
_ROPE_THETA = 10_000.0
_CONTROLS = ["<|unknown|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
_MARKS = [*"0123456789", "\n", ",", ".", ":", "?"]
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}CALLS"
    "{% if m.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_TOOLS = "{% if tools %}<|system|>{% for t in tools %}{{ t.function.name }} {% endfor %}{% endif %}"
_CALLS = (
    '{% for c in m.tool_calls or [] %}<tool_call>{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}</tool_call>{% endfor %}'
)


def write_word_tokenizer(folder: Path, words: Sequence[str]) -> dict[str, int]:
    """Writes a tokenizer with a token for each word, and returns the id of each token.

    Any other word is the unknown token. A word may have marks and spaces, so that a few tokens
    make a tool call. If `<tool_call>` is among the words, the chat template writes tools and calls.
    """
    vocabulary = list(dict.fromkeys([*_CONTROLS, *_MARKS, *words]))
    ids = {word: index for index, word in enumerate(vocabulary)}
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token=_CONTROLS[0]))
    phrases = [
        re.escape(word) for word in words if len(word) > 1 and not re.fullmatch(r"\w+", word)
    ]
    pattern = Regex("|".join([*phrases, r"\w+|\n|\S"]))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(pattern, "removed", invert=True)
    tokenizer.add_special_tokens(_CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    tools, calls = (_TOOLS, _CALLS) if "<tool_call>" in words else ("", "")
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "unk_token": _CONTROLS[0],
        "eos_token": _CONTROLS[1],
        "chat_template": tools + _TEMPLATE.replace("CALLS", calls),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config, indent=2))
    return ids


def write_tiny_model(folder: Path, words: Sequence[str], kind: str = TINY) -> None:
    """Writes a two-layer Qwen3 of width 64 with random weights, and its tokenizer of `words`.

    With the kind `MATCHING`, its heads start out able to match and copy tokens.
    """
    ids = write_word_tokenizer(folder, words)
    config = {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": _HEAD_SIZE,
        "vocab_size": len(ids),
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        "rope_theta": _ROPE_THETA,
        "tie_word_embeddings": True,
        "eos_token_id": ids[_CONTROLS[1]],
    }
    if kind == MATCHING:
        config["attention_bias"] = True
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    arch = read_architecture(config)
    params = jax.jit(init_params, static_argnums=0)(arch, jax.random.key(0))
    save_weights(_matching(params) if kind == MATCHING else params, arch, folder)


def _matching(params: Params) -> Params:
    """Returns weights whose heads attend to like tokens and copy them.

    One head of the first layer attends to the token before. Pretraining gives a real model such
    heads. Without them, a warm start of a minute seldom learns to look up a name. The scales were
    tuned on that task.
    """
    # Layers are stacked, so a matrix is [layers, rows, columns] and a bias is [layers, size].
    layers = {name: 0.375 * w if w.ndim == 3 else w for name, w in params["layers"].items()}
    layers |= {"k": layers["q"], "o": 3 * layers["v"].mT}
    # RoPE turns the query back onto a key that is one position ahead of it.
    # `turns` is the angle per position of each pair of a head's features, [head size / 2].
    turns = _ROPE_THETA ** -np.linspace(0, 1, _HEAD_SIZE // 2, endpoint=False)
    for name, angles in (("q_bias", 0 * turns), ("k_bias", turns)):
        bias = 6 * (turns > 0.05) * np.stack([np.cos(angles), np.sin(angles)])
        layers[name] = layers[name].at[0, :_HEAD_SIZE].set(bias.ravel())
    return params | {"embed": 1.25 * params["embed"], "layers": layers}
