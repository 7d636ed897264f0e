"""Low-rank adapters: a projection's weight W acts as `W + alpha / rank * B A` (Hu et al. 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxagents.models.architecture import Architecture
from jaxagents.models.decoder import Params, from_stacks, param_shapes, stacks

PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")
_STANDS_FOR = {"delta_qkv": {"q", "k", "v"}, "delta_out": {"o"}}


@dataclass(frozen=True)
class Lora:
    rank: int
    targets: tuple[str, ...] = PROJECTIONS


def adapted(lora: Lora, stack: Params) -> list[str]:
    """The matrices that get an adapter. Experts and their router get none."""
    others = [name for name, usual in _STANDS_FOR.items() if usual & set(lora.targets)]
    return [name for name in (*lora.targets, *others) if name in stack]


def init_adapter(arch: Architecture, lora: Lora, key: jax.Array) -> Params:
    """A is uniform, as in peft. B is zero, so the adapter starts by changing nothing."""
    shapes = stacks(param_shapes(arch)["layers"])
    wanted = [(n, name) for n, stack in enumerate(shapes) for name in adapted(lora, stack)]
    layers: list[Params] = [{} for _ in shapes]
    for (n, name), own in zip(wanted, jax.random.split(key, len(wanted)), strict=True):
        count, outputs, inputs = shapes[n][name].shape
        uniform = jax.random.uniform(own, (count, lora.rank, inputs), minval=-1)
        layers[n][f"{name}_a"] = uniform * inputs**-0.5
        layers[n][f"{name}_b"] = jnp.zeros((count, outputs, lora.rank))
    return {"layers": from_stacks(layers)}


def overlay(base: Any, own: Any) -> Any:
    """One model of a base and what is trained on it, sharing their arrays. Layers may be a list."""
    if isinstance(base, list):
        return [overlay(*pair) for pair in zip(base, own, strict=True)]
    if isinstance(base, dict):
        return base | {name: overlay(base.get(name), part) for name, part in own.items()}
    return own


def joined(adapters: Sequence[Params]) -> Params:
    """One adapter whose rank holds those of all. `Layer.adapters` then picks each token's."""
    return jax.tree.map_with_path(
        lambda path, *halves: jnp.concatenate(halves, -2 if path[-1].key.endswith("_a") else -1),
        *adapters,
    )


def merged(base: Params, adapter: Params, scale: float) -> Params:
    """Plain float32 weights that act as `base` does with `adapter`."""
    params = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), base)
    for stack, halves in zip(stacks(params["layers"]), stacks(adapter["layers"]), strict=True):
        for name in (name for name in stack if f"{name}_a" in halves):
            change = jnp.matmul(halves[f"{name}_b"], halves[f"{name}_a"], precision="highest")
            stack[name] += scale * change
    return params
