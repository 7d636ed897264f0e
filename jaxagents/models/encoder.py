"""Defines the BERT encoder of dense retrieval, which covers Contriever and E5."""

import dataclasses
import functools
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import traverse_util
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tokenizers import Tokenizer

from jaxagents.models.decoder import scan_layers
from jaxagents.models.embedding_config import MAX_TOKENS, EmbeddingConfig, read_config, split_kind
from jaxagents.support.hub import model_folder
from jaxagents.types.errors import UserError

# The texts that a device takes at once, by their padded length. Each entry is a compiled program,
# so an accelerator has three: for queries, for passages of about 100 words, and for all others.
_ACCELERATOR_BATCHES = {64: 16, 192: 32, MAX_TOKENS: 8}
# On a CPU, small batches stay in the cache and waste little.
_CPU_BATCHES = {
    kind: {n: max(1, tokens // n) for n in (16, 32, 64, 96, 128, 160, 192, 256, 384, MAX_TOKENS)}
    for kind, tokens in (("query", 256), ("passage", 1024))
}
_CHARACTERS_PER_TOKEN = 32


class BertLayer(nn.Module):
    """Computes one post-norm layer of BERT.

    Its submodules have the checkpoint's names, with underscores for dots.
    """

    settings: EmbeddingConfig

    @nn.compact
    def __call__(self, x: jax.Array, is_token: jax.Array) -> tuple[jax.Array, None]:
        """Returns the next `x` [texts, length, width]. `is_token` [texts, length] masks padding."""
        width, heads = self.settings.hidden_size, self.settings.num_attention_heads
        query, key, value = (
            nn.Dense(width, name=f"attention_self_{name}")(x).reshape(*x.shape[:2], heads, -1)
            for name in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(query, key, value, mask=is_token[:, None, None])
        x += nn.Dense(width, name="attention_output_dense")(mixed.reshape(x.shape))
        x = _norm(self.settings, "attention_output_LayerNorm")(x)
        wide = nn.Dense(self.settings.intermediate_size, name="intermediate_dense")(x)
        x += nn.Dense(width, name="output_dense")(nn.gelu(wide, approximate=False))
        return _norm(self.settings, "output_LayerNorm")(x), None


class Bert(nn.Module):
    """Computes a text's vector with BERT, and pools it as its settings say."""

    settings: EmbeddingConfig

    @nn.compact
    def __call__(self, ids: jax.Array, lengths: jax.Array) -> jax.Array:
        """Returns the vectors [texts, width] of `ids` [texts, length], with `lengths` [texts]."""
        config = self.settings
        positions = jnp.arange(ids.shape[1])
        is_token = positions < lengths[:, None]
        table = functools.partial(nn.Embed, features=config.hidden_size)
        x = table(config.vocab_size, name="word_embeddings")(ids)
        x += table(config.type_vocab_size, name="token_type_embeddings")(jnp.zeros_like(positions))
        x += table(config.max_position_embeddings, name="position_embeddings")(positions)
        layers = scan_layers(BertLayer, in_axes=nn.broadcast, length=config.num_hidden_layers)
        x, _ = layers(config, name="layers")(_norm(config, "LayerNorm")(x), is_token)
        pooled = x[:, 0] if config.pooling == "cls" else x.mean(1, where=is_token[..., None])
        if config.normalize:
            pooled /= jnp.linalg.norm(pooled, axis=-1, keepdims=True)
        return pooled


def _norm(settings: EmbeddingConfig, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(settings.layer_norm_eps, use_fast_variance=False, name=name)


@functools.partial(jax.jit, static_argnums=0)
def _forward(settings: EmbeddingConfig, params: Any, ids: jax.Array, lengths: jax.Array) -> Any:
    # Full float32, so that an index built on one kind of device can be searched on another.
    with jax.default_matmul_precision("highest"):
        return Bert(settings).apply({"params": params}, ids, lengths)


class TextEncoder:
    """Embeds texts on this host's devices, which each take a share of every batch.

    `name` is a hub name or a folder, with an optional kind before it, as in `e5:my-folder`.
    The attribute `digest` identifies the weights, the vocabulary and the settings.
    """

    def __init__(self, name: str) -> None:
        model = split_kind(name)[1]
        folder = model_folder(model)
        # An index remembers the name, and may be opened from another directory.
        is_local = Path(model).expanduser().is_dir()
        self.name = name.removesuffix(model) + str(folder.absolute()) if is_local else name
        self.settings = read_config(folder, name)
        self.width = self.settings.hidden_size
        self._tokenizer = _read_tokenizer(folder, self.settings)
        params = _read_params(folder, self.settings)

        digest = hashlib.sha256(repr(dataclasses.astuple(self.settings)).encode())
        digest.update(repr(sorted(self._tokenizer.get_vocab().items())).encode())
        for leaf in jax.tree.leaves(params):
            digest.update(leaf.data)
        self.digest = digest.hexdigest()

        mesh = Mesh(np.array(jax.local_devices()), ("texts",))
        self.device_count = mesh.size
        self._by_text = NamedSharding(mesh, PartitionSpec("texts"))
        self._params = jax.device_put(params, NamedSharding(mesh, PartitionSpec()))

    def embed_queries(self, texts: Sequence[str]) -> np.ndarray:
        """Returns the vectors [texts, width] of search queries."""
        return self._embed([self.settings.query_prefix + text for text in texts], "query")

    def embed_passages(self, texts: Sequence[str]) -> np.ndarray:
        """Returns the vectors [texts, width] of passages of a corpus."""
        return self._embed([self.settings.passage_prefix + text for text in texts], "passage")

    def _embed(self, texts: list[str], kind: str) -> np.ndarray:
        """Embeds texts in batches by length.

        A batch's shape follows from each text's own length, so its company changes no vector.
        """
        limit = self.settings.max_tokens
        # The tokenizer would work through all of a huge text, and refuses lone surrogates.
        texts = [t[: limit * _CHARACTERS_PER_TOKEN].encode(errors="ignore").decode() for t in texts]
        tokens = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
        sizes = _CPU_BATCHES[kind] if jax.default_backend() == "cpu" else _ACCELERATOR_BATCHES
        by_bucket = defaultdict(list)
        for row, ids in enumerate(tokens):
            by_bucket[next((n for n in sizes if len(ids) <= n), limit)].append(row)

        batches = []
        for bucket, rows in by_bucket.items():
            size = sizes.get(bucket, 1) * self.device_count
            length = min(bucket, limit)
            for start in range(0, len(rows), size):
                batch = rows[start : start + size]
                batches.append((batch, self._run([tokens[row] for row in batch], size, length)))
        vectors = np.empty((len(texts), self.width), np.float32)
        for batch, result in batches:
            vectors[batch] = np.asarray(result)[: len(batch)]
        return vectors

    def _run(self, tokens: list[list[int]], size: int, length: int) -> jax.Array:
        """Pads texts to [size, length], and starts to embed them without waiting."""
        ids = np.zeros((size, length), np.int32)
        lengths = np.ones(size, np.int32)
        for row, text_ids in enumerate(tokens):
            ids[row, : len(text_ids)] = text_ids
            lengths[row] = len(text_ids)
        return _forward(self.settings, self._params, *jax.device_put((ids, lengths), self._by_text))


def weight_count(config: dict[str, Any]) -> int:
    """Returns the number of weights of an encoder with this `config.json`."""
    width, mlp_width = config["hidden_size"], config["intermediate_size"]
    rows = config["vocab_size"] + config["max_position_embeddings"]
    layer = 4 * width * width + 2 * width * mlp_width + 9 * width + mlp_width
    tables = (rows + config.get("type_vocab_size", 2) + 2) * width
    return tables + config["num_hidden_layers"] * layer


def _read_tokenizer(folder: Path, settings: EmbeddingConfig) -> Tokenizer:
    try:
        if (folder / "tokenizer.json").is_file():
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        elif (folder / "vocab.txt").is_file():
            from transformers import BertTokenizer

            tokenizer = BertTokenizer.from_pretrained(folder).backend_tokenizer
        else:
            raise FileNotFoundError("it has neither tokenizer.json nor vocab.txt")
    except Exception as error:  # The tokenizers package raises nothing narrower.
        raise UserError(f"The tokenizer in {folder} cannot be read: {error}") from error
    if tokenizer.get_vocab_size() > settings.vocab_size:
        raise UserError(f"The tokenizer in {folder} has more tokens than the model has rows.")
    tokenizer.no_padding()
    tokenizer.enable_truncation(settings.max_tokens)
    return tokenizer


def _read_params(folder: Path, settings: EmbeddingConfig) -> dict[str, Any]:
    """Returns the weights in float32. A missing, misshapen or unused tensor is refused by name."""
    stored: dict[str, np.ndarray] = {}
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with safetensors.safe_open(path, "numpy") as file:
                stored |= {_plain_name(key): file.get_tensor(key) for key in list(file.keys())}
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} cannot be read: {error}") from error

    def take(name: str, shape: tuple[int, ...], transposed: bool) -> np.ndarray:
        if name not in stored:
            raise UserError(f"The encoder in {folder} lacks the tensor {name}.")
        tensor = stored.pop(name).T if transposed else stored.pop(name)
        if tensor.shape != shape:
            raise UserError(f"The tensor {name} in {folder} does not fit its config.json.")
        return np.ascontiguousarray(tensor, np.float32)

    ids, lengths = np.zeros((1, 1), np.int32), np.ones(1, np.int32)
    shapes = jax.eval_shape(lambda: Bert(settings).init(jax.random.key(0), ids, lengths))["params"]
    params = {}
    for key, leaf in traverse_util.flatten_dict(shapes).items():
        suffix = "bias" if key[-1] == "bias" else "weight"
        if key[0] == "layers":
            name = f"{key[1].replace('_', '.')}.{suffix}"
            names = (f"encoder.layer.{number}.{name}" for number in range(leaf.shape[0]))
            params[key] = np.stack([take(n, leaf.shape[1:], key[-1] == "kernel") for n in names])
        else:
            params[key] = take(f"embeddings.{key[0]}.{suffix}", leaf.shape, False)
    # The pretraining heads and the table of positions play no part in a text's vector.
    heads = ("pooler.", "cls.", "embeddings.position_ids")
    if unused := [name for name in stored if not name.startswith(heads)]:
        raise UserError(f"The encoder in {folder} has a tensor that BERT has not: {min(unused)}.")
    return traverse_util.unflatten_dict(params)


def _plain_name(key: str) -> str:
    """Returns a tensor's name as `BertModel` has it. Older norms have `gamma` and `beta`."""
    return key.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")
