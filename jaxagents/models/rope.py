"""Computes rotary position embeddings (RoPE): the frequencies under each scaling, and their use."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents.types.errors import UserError

Rotation = tuple[jax.Array, jax.Array]
"""The cosines and sines of the tokens' angles, [tokens, 1, frequencies] each."""


class Rope(NamedTuple):
    """Describes one layer's rotary embedding."""

    frequencies: tuple[float, ...]
    """Each rotates two of a head's first dimensions. Any other dimensions stay as they are."""
    gain: float = 1.0
    """YaRN's factor on the rotated dimensions."""


def read_rope(config: Mapping[str, Any], head_size: int) -> Rope:
    """Returns the RoPE of a `config.json`.

    It reads both spellings: `rope_theta` with `rope_scaling`, and `rope_parameters`.
    """
    rope = {**(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
    theta = float(rope.get("rope_theta") or config.get("rope_theta") or 10_000)
    share = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
    size = int(head_size * share)
    frequencies = theta ** -(np.arange(0, size, 2) / size)
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    if scaling == "proportional":  # The whole head's frequencies, of which the slow ones are 0.
        dimensions = np.arange(0, head_size, 2)
        frequencies = theta ** -(dimensions / head_size) / rope.get("factor", 1)
        frequencies[size // 2 :] = 0
    elif scaling == "linear":
        frequencies = frequencies / rope["factor"]
    elif scaling == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        unscaled = np.clip((turns - low) / (high - low), 0, 1)
        frequencies = frequencies * (unscaled + (1 - unscaled) / rope["factor"])
    elif scaling == "yarn":
        scales, gain = _yarn(rope, config["max_position_embeddings"], theta, size)
        return Rope(tuple((frequencies * scales).tolist()), gain)
    elif scaling != "default":
        raise UserError(
            f"RoPE scaling {scaling!r} is not supported; use default, linear, llama3, "
            "proportional or yarn."
        )
    return Rope(tuple(frequencies.tolist()))


def stretched_positions(config: Mapping[str, Any]) -> int:
    """Returns how many positions a model has, with those that YaRN adds.

    Model cards turn YaRN on and leave `max_position_embeddings` as it was.
    """
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    declared = config["max_position_embeddings"]
    if (rope.get("rope_type") or rope.get("type")) != "yarn":
        return declared
    trained = rope.get("original_max_position_embeddings", declared)
    return max(declared, int(trained * (rope.get("factor") or 1)))


def _yarn(
    rope: Mapping[str, Any], positions: int, theta: float, size: int
) -> tuple[np.ndarray, float]:
    """Returns YaRN's factor on each frequency [size / 2], and its gain (Peng et al. 2023).

    Slow frequencies are stretched and fast ones kept, with a ramp between.
    """
    trained = rope.get("original_max_position_embeddings", positions)
    factor = rope["factor"] or positions / trained
    turns = np.array([rope.get("beta_fast") or 32, rope.get("beta_slow") or 1])
    first, last = size / 2 * np.log(trained / (2 * np.pi * turns)) / math.log(theta)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    stretched = np.clip((np.arange(size // 2) - first) / (last - first or 1e-3), 0, 1)
    log_factor = 0.1 * math.log(max(factor, 1))
    over, under = rope.get("mscale"), rope.get("mscale_all_dim")
    gain = (1 + over * log_factor) / (1 + under * log_factor) if over and under else 1 + log_factor
    return 1 - stretched + stretched / factor, rope.get("attention_factor") or gain


def rotation_at(rope: Rope, positions: jax.Array) -> Rotation:
    """Returns the rotation of tokens at `positions` [tokens]."""
    angles = positions[..., None, None] * jnp.asarray(rope.frequencies, jnp.float32)

    def in_a_loop(angles: jax.Array) -> Rotation:
        # Only a loop keeps a CPU from computing each sine again for every head of every layer.
        cos, sin = jax.lax.map(
            lambda i: jnp.where(i, jnp.sin(angles), jnp.cos(angles)), jnp.arange(2)
        )
        return cos, sin

    cos, sin = jax.lax.platform_dependent(
        angles, cpu=in_a_loop, default=lambda angles: (jnp.cos(angles), jnp.sin(angles))
    )
    return (cos, sin) if rope.gain == 1 else (cos * rope.gain, sin * rope.gain)


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    """Rotates queries or keys [tokens, heads, size]. The result is float32."""
    cos, sin = rotation
    low, high, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin, rest], -1)
