"""Makes a model of a given shape with random weights and made-up words, with no download."""

import json
import random
import tempfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from jaxagents.assembly.models import Model, Models
from jaxagents.cli.bench.shapes import Shaped
from jaxagents.config.recipes import Recipe, build_config
from jaxagents.demo.tiny import write_word_tokenizer
from jaxagents.models.decoder import Params

_NUMERALS = 100
"""A reranker names passages by number, so each must be a word."""
_OTHER_TOKENS = _NUMERALS + 64


def random_text(rng: random.Random, shape: Mapping[str, Any], words: int) -> str:
    """Returns text of so many words, each of which is one token for a model of that `shape`."""
    return " ".join(f"w{rng.randrange(shape['vocab_size'] - _OTHER_TOKENS)}" for _ in range(words))


def shaped_config(workload: Shaped, recipe: Recipe, overrides: Mapping[str, Any]) -> ConfigDict:
    """Returns a recipe's config on the accelerator's path, with a workload's tasks and rank."""
    sizes = {"rollout.tasks": workload.tasks * jax.device_count(), "lora.rank": workload.lora_rank}
    return build_config(build_config(recipe, {"backend": "accelerator", **sizes}), overrides)


def open_models(shape: Mapping[str, Any], config: ConfigDict, needs: Collection) -> Models:
    """Returns a run's models, where `shape` is the `config.json` of the only one."""
    words = [f"w{n}" for n in range(shape["vocab_size"] - _OTHER_TOKENS)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_word_tokenizer(folder, [*map(str, range(_NUMERALS)), *words])
        (folder / "config.json").write_text(json.dumps(shape))
        return Models({"": folder}, config, needs)


def random_weights(model: Model) -> Params:
    """Returns the model's starting weights, made on its devices. Norms are one."""

    def fill(path: tuple, leaf: Any) -> jax.Array:
        if "norm" in path[-1].key:
            return jnp.ones(leaf.shape, leaf.dtype)
        key = jax.random.key(zlib.crc32(path[-1].key.encode()))
        # A layer at a time, as the random bits of a whole stack might not fit.
        keys = jax.random.split(key, leaf.shape[0] if leaf.ndim == 3 else 1)
        layers = jax.lax.map(
            lambda key: 0.02 * jax.random.normal(key, leaf.shape[-2:]).astype(leaf.dtype), keys
        )
        return layers.reshape(leaf.shape)

    layout = model.layout(model.start_dtype)
    shardings = jax.tree.map(lambda leaf: leaf.sharding, layout)
    return jax.jit(lambda: jax.tree.map_with_path(fill, layout), out_shardings=shardings)()
