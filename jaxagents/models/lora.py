"""Low-rank adapters: a projection's weight W acts as `W + alpha / rank * B A` (Hu et al. 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxagents.models.architecture import Architecture
from jaxagents.models.decoder import Params, param_shapes

PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")


@dataclass(frozen=True)
class Lora:
    rank: int
    targets: tuple[str, ...] = PROJECTIONS


def init_adapter(arch: Architecture, lora: Lora, key: jax.Array) -> Params:
    """A is uniform, as in peft. B is zero, so the adapter starts by changing nothing."""
    shapes, layers = param_shapes(arch)["layers"], {}
    for name, own in zip(lora.targets, jax.random.split(key, len(lora.targets)), strict=True):
        count, outputs, inputs = shapes[name].shape
        uniform = jax.random.uniform(own, (count, lora.rank, inputs), minval=-1)
        layers[f"{name}_a"] = uniform * inputs**-0.5
        layers[f"{name}_b"] = jnp.zeros((count, outputs, lora.rank))
    return {"layers": layers}


def overlay(base: Params | None, own: Params) -> Params:
    """One model of a base and what is trained on it, sharing their arrays. Layers may be a list."""
    if base is None:
        return own
    below, above = base["layers"], own["layers"]
    if isinstance(below, list):
        return base | own | {"layers": [a | b for a, b in zip(below, above, strict=True)]}
    return base | own | {"layers": below | above}


def joined(adapters: Sequence[Params]) -> Params:
    """One adapter whose rank holds those of all. `Layer.adapters` then picks each token's."""
    return jax.tree.map_with_path(
        lambda path, *halves: jnp.concatenate(halves, -2 if path[-1].key.endswith("_a") else -1),
        *adapters,
    )


def merged(base: Params, adapter: Params, scale: float) -> Params:
    """Plain float32 weights that act as `base` does with `adapter`."""
    params, halves = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), base), adapter["layers"]
    for name in PROJECTIONS:
        if f"{name}_a" in halves:
            change = jnp.matmul(halves[f"{name}_b"], halves[f"{name}_a"], precision="highest")
            params["layers"][name] += scale * change
    return params
