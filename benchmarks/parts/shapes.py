"""Models by their shape alone, and random weights for them."""

from typing import Any


def _config(family: str, *sizes: int, tied: bool) -> dict[str, Any]:
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    names += ("num_key_value_heads", "head_dim", "vocab_size")
    fixed = {"model_type": family, "tie_word_embeddings": tied, "max_position_embeddings": 32_768}
    return dict(zip(names, sizes, strict=True)) | fixed


CONFIGS = {
    "tiny": _config("qwen3", 2, 64, 128, 4, 2, 16, 512, tied=True),
    "0.6b": _config("qwen3", 28, 1024, 3072, 16, 8, 128, 151_936, tied=True),  # Qwen3-0.6B
    "8b": _config("llama", 32, 4096, 14_336, 32, 8, 128, 128_256, tied=False),  # Llama 3.1 8B
}


def random_weights(layout: Any) -> Any:
    """Made on the devices, in the shapes, types and shardings of `layout`. Norms are one."""
    import jax
    import jax.numpy as jnp

    def fill(path: tuple, leaf: Any) -> jax.Array:
        if "norm" in path[-1].key:
            return jnp.ones(leaf.shape, leaf.dtype)
        key = jax.random.key(sum(path[-1].key.encode()))
        # A layer at a time, as the random bits of a whole stack might not fit.
        keys = jax.random.split(key, leaf.shape[0] if leaf.ndim == 3 else 1)
        layers = jax.lax.map(
            lambda key: 0.02 * jax.random.normal(key, leaf.shape[-2:]).astype(leaf.dtype), keys
        )
        return layers.reshape(leaf.shape)

    shardings = jax.tree.map(lambda leaf: leaf.sharding, layout)
    return jax.jit(lambda: jax.tree.map_with_path(fill, layout), out_shardings=shardings)()
